"""What an audit is of: one client's plan, and the settings that it trains with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from flip.config import RunConfig
from flip.errors import InputError
from flip.mechanism import PrivacyPlan
from flip.planner.choices import plan_of
from flip.runs.folder import Run
from flip.runs.summary import ClientSummary

# A quarter of SST-2. At epsilon 1 a few thousand canaries are enough to catch a fault.
_SELF_TEST_EXAMPLES = 16_837
_SELF_TEST = {"clients": 1, "rounds": 5, "local_steps": 31, "batch_size": 550, "epsilon": 1.0}
_SELF_TEST_BANDS = 8


@dataclass(frozen=True)
class Subject:
    config: RunConfig  # with no model, the clipping is checked on a small one with random weights
    plan: PrivacyPlan
    name: str
    trained_with: tuple[str, str] | None = None  # of a run: flip's version, and the kernels

    def describe(self) -> str:
        plan, mechanism, recipe = self.plan, self.plan.mechanism, self.config.recipe()
        bands = f" in {mechanism.bands} bands" * (mechanism.noise != "independent")
        return (
            f"{self.name}: {plan.steps:,} steps on {plan.examples:,} examples in batches of {plan.batch_size:,}; "
            f"{mechanism.sampler} sampler, {mechanism.adjacency}; {mechanism.noise} noise{bands}, multiplier "
            f"{plan.noise_multiplier:g}; {recipe.clipping} clipping, {recipe.learner} learner, "
            f"{self.config.optimizer}, {recipe.precision}"
        )

    def caveat(self, version: str, backend: str) -> str:
        """Says so if the audited code is not the code that trained."""
        if self.config.deployment:
            return "This tested the code on the auditor's machine, and not that of any site."
        if self.trained_with in (None, (version, backend)):
            return ""
        trained = "flip {} on {} kernels".format(*self.trained_with or ())
        return f"This tested flip {version} on {backend} kernels, but the run trained with {trained}."


def self_test(**settings: Any) -> Subject:
    bands = {"bands": _SELF_TEST_BANDS} if settings.get("noise", "independent") != "independent" else {}
    config = RunConfig(**_SELF_TEST | bands | settings)
    return Subject(config, plan_of(config, 1, _SELF_TEST_EXAMPLES), "Self-test")


def of_planned_run(config: RunConfig, clients: Sequence[ClientSummary], number: int | None) -> Subject:
    client = _choose(config, clients, number)
    return Subject(config, plan_of(config, client.client, client.size), f"Client {client.client}")


def of_run(run: Run, number: int | None) -> Subject:
    """With the plan that the client's releases state, if it has made any."""
    client = _choose(run.config, run.summary.clients, number).client
    receipts = (each for record in run.rounds for each in record.releases if each.client == client)
    plan = next((each.plan for each in receipts if isinstance(each.plan, PrivacyPlan)), None)
    subject = (
        Subject(run.config, plan, f"Client {client}")
        if plan
        else of_planned_run(run.config, run.summary.clients, client)
    )
    version = run.environment.get("versions", {}).get("flip-dp", "of an unknown version")
    return replace(subject, trained_with=(version, run.summary.backend))


def _choose(config: RunConfig, clients: Sequence[ClientSummary], number: int | None) -> ClientSummary:
    """Client `number`, or else the one with the highest budget; of several such, the smallest."""
    if config.no_privacy:
        raise InputError("no_privacy is set: there is no guarantee to audit")
    if number is None:
        return max(clients, key=lambda each: (config.budget(each.client).epsilon, -each.examples))
    if not 1 <= number <= len(clients):
        raise InputError(f"client is {number}: it must be from 1 to {len(clients)}")
    return clients[number - 1]
