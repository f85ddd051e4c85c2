"""Where a run stands: what `flip.simulate` returns, `--json` prints and status.json holds."""

from dataclasses import asdict
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, computed_field

from flip.mechanism import Accountant, Adjacency, PrivacyPlan, Sampler
from flip.terms import Receipt

Status = Literal["planned", "running", "paused", "stopped", "failed", "completed"]


class ClientSummary(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    client: int
    examples: int
    steps: int  # taken; in a dry run, planned
    planned_steps: int
    noise_multiplier: float
    epsilon: NonNegativeFloat | None  # of those steps; None without privacy

    @classmethod
    def of(cls, receipt: Receipt) -> Self:
        plan = receipt.plan
        return cls(
            client=receipt.client,
            examples=plan.examples,
            steps=receipt.steps,
            planned_steps=plan.steps,
            noise_multiplier=plan.noise_multiplier if isinstance(plan, PrivacyPlan) else 0.0,
            epsilon=receipt.epsilon,
        )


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
    warnings: tuple[str, ...] = ()  # what weakens the guarantee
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

    def with_receipt(self, receipt: Receipt) -> Self:
        """Spending never goes down, and the terms shown beside an epsilon are those of its receipt."""
        clients = list(self.clients)
        if receipt.steps < clients[receipt.client - 1].steps:
            return self
        clients[receipt.client - 1] = ClientSummary.of(receipt)
        mechanism = asdict(receipt.plan.mechanism) if isinstance(receipt.plan, PrivacyPlan) else {}
        return self.changed(clients=tuple(clients), delta=receipt.delta, **mechanism)
