"""Runs the rounds of a federation over any Flower grid, from the run folder's last checkpoint."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from flip import wire
from flip.config import RunConfig
from flip.engine.settings import OptimizerSettings
from flip.errors import Divergence, InputError, RunError
from flip.runs import RoundRecord, RunFolder
from flip.server.aggregation import FederatedAverage
from flip.server.global_model import GlobalModel
from flip.summary import Summary
from flip.terms import Receipt, Terms
from flip.wire import Introduction, Proposal, RoundRequest, Weights


def chosen_clients(config: RunConfig, round: int) -> list[int]:
    """Fixed by the seed, so that a resumed round asks the same clients. The guarantee does not rely on it."""
    return sorted(random.Random(f"{config.seed}/{round}").sample(range(1, config.clients + 1), config.clients_a_round))


@dataclass(kw_only=True)
class Coordinator:
    run_id: str
    config: RunConfig
    optimizer: OptimizerSettings
    folder: RunFolder
    model: GlobalModel
    summary: Summary
    on_change: Callable[[Summary], None]

    def run(self, grid: Grid) -> None:
        """However it ends, status.json says so and counts every release that has arrived."""
        try:
            self._run_rounds(grid)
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

    def _run_rounds(self, grid: Grid) -> None:
        finished, checkpoint = self.folder.rewind()
        weights = checkpoint or self.model.learner.parameters.snapshot()
        metrics = finished[-1].metrics if finished else {}
        self._publish(self.summary.changed(rounds=len(finished), metrics=metrics))

        members = self._meet(grid) if len(finished) < self.config.rounds else {}
        self._reserve(grid, members)
        for round in range(len(finished) + 1, self.config.rounds + 1):
            weights, receipts = self._train(grid, members, round, weights)
            metrics, by_class = self.model.evaluate(weights)
            record = RoundRecord(round=round, metrics=metrics, class_accuracy=by_class, releases=receipts)
            self.folder.commit_round(record, weights)
            self.folder.log(f"round {round} finished: {record.metrics}")
            self._publish(self.summary.changed(rounds=round, metrics=record.metrics))
            if self.config.pause and round < self.config.rounds:
                self._end_early("paused", None)
                return

        self.folder.write_model(partial(self.model.export, weights))
        self.folder.log("completed")
        self._publish(self.summary.changed(status="completed"))

    def _meet(self, grid: Grid) -> dict[int, Introduction]:
        """Who is behind each node."""
        names = {node: f"node {node}" for node in grid.get_node_ids()}
        questions = [Message(RecordDict(), node, MessageType.QUERY) for node in names]
        members = {node: wire.decode(Introduction, answer) for node, answer in _answers(grid, questions, names)}
        if sorted(member.client for member in members.values()) != list(range(1, self.config.clients + 1)):
            raise RunError(f"the run needs clients 1 to {self.config.clients}, each once, but others answered")
        return members

    def _reserve(self, grid: Grid, members: dict[int, Introduction]) -> None:
        """Every client, chosen or not, binds itself to its data and terms before any of them trains."""
        names = {node: f"client {member.client}" for node, member in members.items()}
        proposals = [
            Message(wire.encode(self._proposal(member.client)), node, f"{MessageType.QUERY}.reserve")
            for node, member in members.items()
        ]
        for node, answer in _answers(grid, proposals, names):
            receipt = wire.decode(Receipt, answer)
            if receipt.steps < self.summary.clients[receipt.client - 1].steps:
                raise RunError(f"{names[node]}: its ledger is older than the run, so it would spend its budget twice")
            self.summary = self.summary.with_receipt(receipt)
        self._publish(self.summary)

    def _train(
        self, grid: Grid, members: dict[int, Introduction], round: int, weights: Weights
    ) -> tuple[Weights, tuple[Receipt, ...]]:
        chosen = set(chosen_clients(self.config, round))
        names = {
            node: f"round {round}, client {each.client}" for node, each in members.items() if each.client in chosen
        }
        tensors = wire.encode_tensors(weights)
        requests = [
            Message(wire.encode(self._request(members[node].client, round), tensors), node, MessageType.TRAIN)
            for node in names
        ]
        average, receipts = FederatedAverage(weights), []
        for node, answer in _answers(grid, requests, names):
            receipt = wire.decode(Receipt, answer)
            receipts.append(receipt)
            # Spent from this moment, whether or not the round goes on to finish.
            self._publish(self.summary.with_receipt(receipt))
            average.add(wire.decode_tensors(answer), examples=members[node].examples, sender=names[node])
        return average.result(), tuple(receipts)

    def _proposal(self, client: int) -> Proposal:
        return Proposal(run_id=self.run_id, terms=Terms.from_config(self.config, client))

    def _request(self, client: int, round: int) -> RoundRequest:
        return RoundRequest(**dict(self._proposal(client)), round=round, optimizer=self.optimizer)

    def _publish(self, summary: Summary) -> None:
        self.summary = summary
        self.folder.write_summary(summary)
        self.on_change(summary)

    def _end_early(self, status: str, error: str | None) -> None:
        self.summary = self.summary.changed(status=status, error=error)
        with suppress(OSError):  # a full disk must not hide the cause
            self.folder.write_summary(self.summary)
            self.folder.log(f"{status}: {error}" if error else status)
        self.on_change(self.summary)


def _answers(grid: Grid, messages: Iterable[Message], names: dict[int, str]) -> Iterator[tuple[int, RecordDict]]:
    """Each node's answer as it arrives. Flower passes over errors and silence; here either one fails the run."""
    waiting = dict(names)
    for reply in grid.send_and_receive(messages):
        name = waiting.pop(reply.metadata.src_node_id)
        if reply.has_error():
            raise RunError(f"{name}: {reply.error.reason}")
        yield reply.metadata.src_node_id, reply.content
    if waiting:
        raise RunError(f"{'; '.join(waiting.values())}: no reply")
