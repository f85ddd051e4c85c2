"""Where a run stands: what `flip.simulate` returns, `--json` prints and status.json holds."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, computed_field

from flip.mechanism import Accountant, Adjacency, PrivacyPlan, Sampler
from flip.protocol.training_request import Correlation, Receipt

Status = Literal["planned", "running", "paused", "stopped", "failed", "completed"]


class ClientSummary(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    client: int
    name: str | None = None  # of its site, in a deployment
    examples: int
    steps: int  # taken; in a dry run, planned
    planned_steps: int
    noise_multiplier: float
    epsilon: NonNegativeFloat | None  # of those steps; None without privacy
    unanswered: tuple[
        int, ...
    ] = ()  # rounds since a site's last receipt that it was sent; `steps` counts them as taken

    @classmethod
    def of(cls, receipt: Receipt, name: str | None = None) -> Self:
        plan = receipt.plan
        return cls(
            client=receipt.client,
            name=name,
            examples=plan.examples,
            steps=receipt.steps,
            planned_steps=plan.steps,
            noise_multiplier=plan.noise_multiplier if isinstance(plan, PrivacyPlan) else 0.0,
            epsilon=receipt.epsilon,
        )


class Skip(BaseModel):
    """A client that a round went on without."""

    model_config = ConfigDict(frozen=True)

    round: int  # 0 for a site that was left out of the whole run
    who: str
    why: str

    def sentence(self) -> str:
        return f"{f'Round {self.round}' if self.round else 'The run'} went on without {self.who}: {self.why}"


class Summary(BaseModel):
    """Without privacy, epsilon and all that qualifies it are None."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run: Path | None
    status: Status
    task: str
    model: str
    rounds: int  # finished; in a dry run, planned
    planned_rounds: int
    batch_size: int
    metrics: dict[str, float]
    delta: float | None
    adjacency: Adjacency | None
    accountant: Accountant | None
    sampler: Sampler | None
    backend: str
    clients: tuple[ClientSummary, ...]
    correlation: Correlation | None = None  # of correlated noise
    warnings: tuple[str, ...] = ()  # what weakens the guarantee
    skipped: tuple[Skip, ...] = ()
    error: str | None = None
    diverged: bool = False  # then resuming cannot help

    @computed_field  # type: ignore[prop-decorator]
    @property
    def epsilon(self) -> float | None:
        """The worst client's. Shards are disjoint, so it holds for every example of the run."""
        spent = [client.epsilon for client in self.clients if client.epsilon is not None]
        return max(spent) if len(spent) == len(self.clients) else None

    def changed(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def confirmed_steps(self, client: ClientSummary) -> int:
        return client.steps - len(client.unanswered) * (client.planned_steps // self.planned_rounds)

    def with_receipts(self, receipts: Iterable[Receipt]) -> Self:
        """Spending never goes down, and the terms shown beside an epsilon are those of its receipt."""
        clients, terms = list(self.clients), {}
        for receipt in receipts:
            known = clients[receipt.client - 1]
            if receipt.steps >= self.confirmed_steps(known) + bool(known.unanswered):
                clients[receipt.client - 1] = ClientSummary.of(receipt, known.name)
                terms = {"delta": receipt.delta, **_analysis(receipt)}
        return self.changed(clients=tuple(clients), **terms)


def _analysis(receipt: Receipt) -> dict[str, object]:
    mechanism = asdict(receipt.plan.mechanism) if isinstance(receipt.plan, PrivacyPlan) else {}
    return {name: value for name, value in mechanism.items() if name in ("accountant", "sampler", "adjacency")}
