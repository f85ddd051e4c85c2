"""Runs the rounds of a federation over any Flower grid, from the run folder's last checkpoint."""

import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from flwr.app import MessageType, RecordDict
from flwr.serverapp import Grid

from flip.config import RunConfig
from flip.errors import Divergence, InputError, RunError
from flip.mechanism import PrivacyPlan
from flip.protocol import messages
from flip.protocol.messages import Proposal, RoundRequest, Weights
from flip.protocol.training_request import Privacy, Receipt
from flip.runs.folder import RoundRecord, RunFolder
from flip.runs.summary import Skip, Summary
from flip.server.aggregation import FederatedAverage
from flip.server.broadcast import Asker, Faults, Member
from flip.server.global_model import GlobalModel


def chosen_clients(config: RunConfig, round: int) -> list[int]:
    """Fixed by the seed, so that a resumed round asks the same clients. The guarantee does not rely on it."""
    return sorted(random.Random(f"{config.seed}/{round}").sample(range(1, config.clients + 1), config.clients_a_round))


@dataclass(kw_only=True)
class Coordinator:
    config: RunConfig
    proposal: Callable[[int], Proposal]  # for a client
    members: Mapping[int, Member]
    folder: RunFolder
    model: GlobalModel
    summary: Summary
    on_change: Callable[[Summary], None]
    on_release: Callable[[Receipt], None] = lambda receipt: None
    on_wait: Callable[[list[str]], None] = lambda absent: None
    _released: list[Receipt] = field(default_factory=list, init=False)  # since status.json was last written
    _published_epsilon: float = field(default=0.0, init=False)

    def run(self, grid: Grid) -> None:
        """However it ends, status.json says so and counts every release that has arrived."""
        config = self.config
        asker = Asker(
            grid=grid, members=self.members, quorum=config.quorum, timeout=config.round_timeout, on_wait=self.on_wait
        )
        try:
            self._run_rounds(asker)
        except KeyboardInterrupt:
            self._end_early("stopped", None)
            raise
        except (RunError, InputError) as error:
            self.summary = self.summary.changed(diverged=isinstance(error, Divergence))
            self._end_early("failed", str(error))
            raise
        except OSError as error:
            self._end_early("failed", f"cannot write to the run folder: {error.strerror or error}")
            raise RunError(self.summary.error) from error
        except Exception as error:
            self._end_early("failed", f"the server failed: {type(error).__name__}: {error}")
            raise RunError(self.summary.error) from error

    def _run_rounds(self, asker: Asker) -> None:
        finished, weights = self.folder.rewind()
        weights = weights or self.model.learner.parameters.snapshot()
        self._publish(rounds=len(finished), metrics=finished[-1].metrics if finished else {})

        if len(finished) < self.config.rounds:
            self._reserve(asker)
        for round in range(len(finished) + 1, self.config.rounds + 1):
            weights, receipts, faults = self._train(asker, round, weights)
            metrics, by_class = self.model.evaluate(weights)
            record = RoundRecord(round=round, metrics=metrics, class_accuracy=by_class, releases=receipts)
            self._note_skips(round, faults)
            self.folder.commit_round(record, weights)
            self.folder.log(f"round {round} finished: {record.metrics}")
            self._publish(rounds=round, metrics=record.metrics)
            if self.config.pause and round < self.config.rounds:
                self._end_early("paused", None)
                return

        self.folder.write_model(partial(self.model.export, weights))
        self.folder.log("completed")
        self._publish(status="completed")

    def _reserve(self, asker: Asker) -> None:
        """Every client, chosen or not, binds itself to its data and terms before any of them trains."""
        clients, receipts = list(self.members), []
        faults = asker.ask(
            clients,
            f"{MessageType.QUERY}.reserve",
            lambda client: messages.encode(self.proposal(client)),
            lambda client, answer: receipts.append(self._receipt(client, answer)),
        )
        asker.require_quorum(clients, faults)
        for receipt in receipts:
            if receipt.steps < self._confirmed_steps(receipt.client):
                title = self.members[receipt.client].title
                raise RunError(f"{title}: its ledger is older than the run, so it would spend its budget twice")
        self._released += receipts
        self._publish()

    def _train(self, asker: Asker, round: int, weights: Weights) -> tuple[Weights, tuple[Receipt, ...], Faults]:
        clients, tensors = chosen_clients(self.config, round), messages.encode_tensors(weights)
        average, receipts = FederatedAverage(weights), {}

        def request(client: int) -> RecordDict:
            if self.config.deployment:
                self._presume_spent(client, round)
            return messages.encode(RoundRequest(**dict(self.proposal(client)), round=round), tensors)

        def accept(client: int, answer: RecordDict) -> None:
            receipt = self._receipt(client, answer)
            self._count(receipt)  # spent from this moment, whether or not the update is of use
            if receipt.round != round or receipt.steps < self._confirmed_steps(client):
                raise RunError(f"its update is stale, from round {receipt.round}")
            average.add(messages.take_tensors(answer), examples=receipt.plan.examples)
            receipts[client] = receipt

        faults = asker.ask(clients, MessageType.TRAIN, request, accept)
        asker.require_quorum(clients, faults, f"round {round}, ")
        return average.result(), tuple(receipts[client] for client in sorted(receipts)), faults

    def _receipt(self, client: int, answer: RecordDict) -> Receipt:
        """One that is for other terms would falsify the run's record."""
        receipt, terms = messages.decode(Receipt, answer), self.proposal(client).terms
        plan, privacy = receipt.plan, terms.privacy
        if plan.examples != self.summary.clients[client - 1].examples:
            raise RunError("its data has changed since the run began")
        schedule = terms.schedule(plan.examples)
        fits = (receipt.client, plan.batch_size, plan.steps) == (client, schedule.batch_size, schedule.steps)
        if isinstance(privacy, Privacy) and isinstance(plan, PrivacyPlan) and receipt.epsilon is not None:
            fits &= (plan.mechanism, plan.clip_norm) == (privacy.mechanism, privacy.clip_norm)
            fits &= receipt.delta == privacy.budget.delta and 0 <= receipt.epsilon <= privacy.budget.epsilon
        else:
            fits &= not isinstance(privacy, Privacy) and not isinstance(plan, PrivacyPlan)
            fits &= receipt.epsilon is None and receipt.delta is None
        if not (fits and 0 <= receipt.steps <= plan.steps):
            raise RunError("its receipt is not for the run's terms")
        return receipt

    def _confirmed_steps(self, client: int) -> int:
        return self.summary.confirmed_steps(self.summary.clients[client - 1])

    def _presume_spent(self, client: int, round: int) -> None:
        """Before a site is asked: it may release an update that this process never gets to count."""
        self._settle()
        clients, terms = list(self.summary.clients), self.proposal(client).terms
        known = clients[client - 1]
        a_round = terms.steps_a_round(known.examples)
        if round in known.unanswered or known.steps >= round * a_round:
            return
        presumed = terms.receipt(terms.plan(known.examples), client=client, round=round, steps=known.steps + a_round)
        changes = {"steps": presumed.steps, "epsilon": presumed.epsilon, "unanswered": (*known.unanswered, round)}
        clients[client - 1] = known.model_copy(update=changes)
        self._publish(clients=tuple(clients))

    def _count(self, receipt: Receipt) -> None:
        """A line for each release. status.json grows with the clients, so it waits unless its epsilon would be low."""
        self._released.append(receipt)
        self.folder.add_release(receipt)
        self.on_release(receipt)
        if self.config.deployment or (receipt.epsilon or 0) > self._published_epsilon:
            self._publish()

    def _note_skips(self, round: int, faults: Faults) -> None:
        if not faults:
            return
        skips = [
            Skip(round=round, who=self.members[client].title, why=str(faults[client])) for client in sorted(faults)
        ]
        for skip in skips:
            self.folder.log(skip.sentence())
        earlier = [skip for skip in self.summary.skipped if skip.round < round]
        self._publish(skipped=(*earlier, *skips))

    def _publish(self, **changes: object) -> None:
        self._settle(**changes)
        self.folder.write_summary(self.summary)
        self._published_epsilon = self.summary.epsilon or 0
        self.on_change(self.summary)

    def _settle(self, **changes: object) -> None:
        self.summary = self.summary.with_receipts(self._released).changed(**changes)
        self._released.clear()

    def _end_early(self, status: str, error: str | None) -> None:
        self._settle(status=status, error=error)
        with suppress(OSError):  # a full disk must not hide the cause
            self.folder.write_summary(self.summary)
            self.folder.log(f"{status}: {error}" if error else status)
        self.on_change(self.summary)
