"""What an audit is of: one client's plan, and the settings that it trains with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flip.analysis.choices import plan_of
from flip.config import RunConfig
from flip.errors import InputError
from flip.mechanism import PrivacyPlan
from flip.runs import Run
from flip.summary import ClientSummary

# A quarter of SST-2. At epsilon 1 a few thousand canaries are enough to catch a fault.
_SELF_TEST_EXAMPLES = 16_837
_SELF_TEST = {"clients": 1, "rounds": 5, "local_steps": 31, "batch_size": 550, "epsilon": 1.0}
_SELF_TEST_BANDS = 8


@dataclass(frozen=True)
class Subject:
    config: RunConfig  # with no model, the clipping is checked on a small one with random weights
    plan: PrivacyPlan
    name: str

    def describe(self) -> str:
        plan, mechanism, recipe = self.plan, self.plan.mechanism, self.config.recipe()
        bands = f" in {mechanism.bands} bands" * (mechanism.noise != "independent")
        return (
            f"{self.name}: {plan.steps:,} steps on {plan.examples:,} examples in batches of {plan.batch_size:,}; "
            f"{mechanism.sampler} sampler, {mechanism.adjacency}; {mechanism.noise} noise{bands}, multiplier "
            f"{plan.noise_multiplier:g}; {recipe.clipping} clipping, {recipe.learner} learner, {recipe.precision}"
        )


def self_test(**settings: Any) -> Subject:
    bands = {"bands": _SELF_TEST_BANDS} if settings.get("noise", "independent") != "independent" else {}
    config = RunConfig(**_SELF_TEST | bands | settings)
    return Subject(config, plan_of(config, 1, _SELF_TEST_EXAMPLES), "Self-test")


def of_planned_run(config: RunConfig, clients: Sequence[ClientSummary], number: int | None) -> Subject:
    client = _choose(config, clients, number)
    return Subject(config, plan_of(config, client.client, client.examples), f"Client {client.client}")


def of_run(run: Run, number: int | None) -> Subject:
    """With the plan that the client's releases state, if it has made any."""
    client = _choose(run.config, run.summary.clients, number).client
    for receipt in (each for record in run.rounds for each in record.releases):
        if receipt.client == client and isinstance(receipt.plan, PrivacyPlan):
            return Subject(run.config, receipt.plan, f"Client {client}")
    return of_planned_run(run.config, run.summary.clients, client)


def _choose(config: RunConfig, clients: Sequence[ClientSummary], number: int | None) -> ClientSummary:
    """Client `number`, or else the one with the highest budget; of several such, the smallest."""
    if config.no_privacy:
        raise InputError("no_privacy is set: there is no guarantee to audit")
    if number is None:
        return max(clients, key=lambda each: (config.budget(each.client).epsilon, -each.examples))
    if not 1 <= number <= len(clients):
        raise InputError(f"client is {number}: it must be from 1 to {len(clients)}")
    return clients[number - 1]
