"""One client's round: reserve the budget, train, record, release."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from flip.clients.ledger import Entry, Ledger, Reservation
from flip.clients.refusal import Refusal
from flip.engine.examples import Examples
from flip.engine.learner import Learner
from flip.engine.optimizer import State
from flip.engine.trainer import Trainer
from flip.protocol.messages import Proposal, Release, RoundRequest, Weights
from flip.protocol.training_request import Receipt


@dataclass(frozen=True, kw_only=True)
class Client:
    """It keeps nothing in memory between rounds, so clients can share one learner."""

    number: int
    size: int
    fingerprint: str  # of its data
    examples: Callable[[], Examples]  # called only to train
    learner: Learner
    ledger: Ledger
    on_step: Callable[[], None] = lambda: None  # for the client's own screen

    @classmethod
    def holding(cls, examples: Examples, **rest: Any) -> Self:
        return cls(size=len(examples), fingerprint=examples.fingerprint(), examples=lambda: examples, **rest)

    def reserve(self, proposal: Proposal) -> Receipt:
        """Freeze the terms and the data for this run, and say how much of its budget is spent."""
        with self.ledger.locked():
            entry = self.ledger.read()
            reservation = self._reservation(entry, proposal)
            return entry.last_receipt or reservation.terms.receipt(
                reservation.plan, client=self.number, round=0, steps=0
            )

    def train(self, request: RoundRequest, weights: Weights) -> Release:
        with self.ledger.locked():
            entry = self.ledger.read()
            reservation = self._reservation(entry, request)
            last = entry.last_receipt
            if last and request.round == last.round:
                return Release(last, self.ledger.read_update())
            if last and request.round < last.round:
                raise Refusal(f"it has already spent the budget of round {last.round}, and cannot go back")
            release, state = self._take_steps(request, weights, reservation, last.steps if last else 0)
            self.ledger.record(reservation, release, state)
            return release

    def _reservation(self, entry: Entry, request: Proposal) -> Reservation:
        reservation = entry.reservation
        if reservation is None:
            reservation = Reservation(
                run_id=request.run_id,
                terms=request.terms,
                plan=request.terms.plan(self.size),
                data_fingerprint=self.fingerprint,
            )
            self.ledger.reserve(reservation)
        if (request.run_id, request.terms) != (reservation.run_id, reservation.terms):
            raise Refusal("the settings differ from those for which it reserved its budget")
        if self.fingerprint != reservation.data_fingerprint:
            raise Refusal("its data has changed since the run began")
        return reservation

    def _take_steps(
        self, request: RoundRequest, weights: Weights, reservation: Reservation, taken: int
    ) -> tuple[Release, State]:
        terms, plan = reservation.terms, reservation.plan
        steps = terms.steps_a_round(plan.examples)
        if taken + steps > plan.steps:
            raise Refusal(f"its budget covers {plan.steps} steps, and another round would exceed it")

        self.learner.parameters.load(weights)
        trainer = Trainer(
            self.learner, self.examples(), plan, request.optimizer, steps_taken=taken, state=self.ledger.read_state()
        )
        for _ in range(steps):
            trainer.step()
            self.on_step()
        receipt = terms.receipt(plan, client=self.number, round=request.round, steps=trainer.steps_taken)
        state = trainer.state()
        del trainer  # frees the optimiser's moments before the update is formed
        trained = self.learner.parameters.snapshot()
        return Release(receipt, {name: tensor.sub_(weights[name]) for name, tensor in trained.items()}), state
