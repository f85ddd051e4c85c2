"""Keeps a run's summary true on disk: every release is counted before anything is done with it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from flip.errors import RunError
from flip.mechanism import PrivacyPlan
from flip.protocol.training_request import Receipt, Terms
from flip.runs.folder import RunFolder
from flip.runs.summary import ClientSummary, Skip, Summary


@dataclass
class Journal:
    folder: RunFolder
    summary: Summary
    terms: Callable[[int], Terms]  # of a client
    on_change: Callable[[Summary], None]
    _released: list[Receipt] = field(default_factory=list, init=False)  # since status.json was last written
    _published_epsilon: float = field(default=0.0, init=False)

    def check(self, client: int, receipt: Receipt) -> Receipt:
        """A receipt for other terms would falsify the run's record."""
        terms, known, plan = self.terms(client), self.summary.clients[client - 1], receipt.plan
        if plan.examples != known.examples:
            raise RunError("its data has changed since the run began")
        schedule, budget = terms.schedule(known.size), terms.budget
        fits = (receipt.client, plan.batch_size, plan.steps) == (client, schedule.batch_size, schedule.steps)
        if budget and isinstance(plan, PrivacyPlan) and receipt.epsilon is not None:
            fits &= terms.privacy == terms.privacy.model_copy(
                update={"mechanism": plan.mechanism, "clip_norm": plan.clip_norm}
            )
            fits &= (plan.centre_noise_multiplier is not None, plan.score_noise_multiplier is not None) == (
                terms.centre,
                terms.scores,
            )
            fits &= (terms.centre or not receipt.centred) and (terms.scores or not receipt.score_share)
            fits &= receipt.delta == budget.delta and 0 <= receipt.epsilon <= budget.epsilon
        else:
            fits &= (
                not budget and not isinstance(plan, PrivacyPlan) and receipt.epsilon is None and receipt.delta is None
            )
        fits &= receipt.sharing == terms.sharing and (receipt.epsilon_alone is None) == (terms.sharing is None)
        fits &= (receipt.epsilon_alone or 0) >= 0 and (terms.sharing is not None or receipt.share is None)
        if not (fits and 0 <= receipt.steps <= plan.steps):
            raise RunError("its receipt is not for the run's terms")
        return receipt

    def confirmed_steps(self, client: int) -> int:
        return self.summary.confirmed_steps(self.summary.clients[client - 1])

    def count(self, receipt: Receipt, *, at_once: bool = False) -> None:
        """A line for each release. status.json grows with the clients, so it waits unless its epsilon would be low."""
        self._released.append(receipt)
        self.folder.add_release(receipt)
        if at_once or (receipt.epsilon or 0) > self._published_epsilon:
            self.publish()

    def note(self, receipts: list[Receipt]) -> None:
        """Receipts that come with no release. The next `publish` writes them."""
        self._released += receipts

    def presume_round(self, client: int, round: int) -> None:
        """Before a site is asked: it may release an update that this process never gets to count."""
        self._settle()
        known = self.summary.clients[client - 1]
        a_round = known.planned_steps // self.summary.planned_rounds
        if round not in known.unanswered and known.steps < round * a_round:
            self._presume(client, steps=known.steps + a_round, unanswered=(*known.unanswered, round))
            self.publish()

    def presume_answers(self, clients: list[int], *, centred: bool = False, score_share: float = 0) -> None:
        """The same for the centre and for scores."""
        self._settle()
        known = list(self.summary.clients)
        for client in clients:
            each = known[client - 1]
            known[client - 1] = self._spending(
                client, centred=centred or each.centred, score_share=max(score_share, each.score_share)
            )
        self.publish(clients=tuple(known))

    def note_skips(self, round: int, reasons: dict[str, str], *, aborted: bool = False) -> None:
        """Who a round lacked, and why. They take the place of those from an earlier try at it."""
        if not (skips := [Skip(round=round, who=who, why=why, aborted=aborted) for who, why in reasons.items()]):
            return
        for skip in skips:
            self.folder.log(skip.sentence())
        earlier = [skip for skip in self.summary.skipped if skip.round < round or not (skip.round or skip.aborted)]
        self.publish(skipped=(*earlier, *skips))

    def publish(self, **changes: object) -> None:
        self._settle(**changes)
        self.folder.write_summary(self.summary)
        self._published_epsilon = self.summary.epsilon or 0
        self.on_change(self.summary)

    def end_early(self, status: str, error: str | None, **changes: object) -> None:
        self._settle(status=status, error=error, **changes)
        with suppress(OSError):  # a full disk must not hide the cause
            self.folder.write_summary(self.summary)
            self.folder.log(f"{status}: {error}" if error else status)
        self.on_change(self.summary)

    def _presume(self, client: int, **changes: object) -> None:
        clients = list(self.summary.clients)
        clients[client - 1] = self._spending(client, **changes)
        self._settle(clients=tuple(clients))

    def _spending(self, client: int, **changes: object) -> ClientSummary:
        """The client's summary with these changes, and with the epsilon that follows from them."""
        changed, terms = self.summary.clients[client - 1].model_copy(update=changes), self.terms(client)
        receipt = terms.receipt(
            terms.plan(changed.size),
            client=client,
            round=0,
            steps=changed.steps,
            centred=changed.centred,
            score_share=changed.score_share,
        )
        return changed.model_copy(update={"epsilon": receipt.epsilon, "epsilon_alone": receipt.epsilon_alone})

    def _settle(self, **changes: object) -> None:
        self.summary = self.summary.with_receipts(self._released).changed(**changes)
        self._released.clear()
