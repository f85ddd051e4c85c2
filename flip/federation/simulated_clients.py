"""Puts a server and its simulated clients together: in this process, or on Ray."""

from functools import partial

from flip.clients.client import Client
from flip.engine.examples import Examples
from flip.federation.estimate import estimate_seconds, frozen_seconds
from flip.federation.observer import Observer
from flip.federation.server_side import ServerSide
from flip.flower.client_app import create_client_app
from flip.flower.local_grid import LocalGrid, run_server_app
from flip.flower.paired_grid import PairedGrid, gains_by_pairing
from flip.flower.ray_grid import Workload, ray_grid
from flip.models import hub
from flip.runs.control import Pace, Progress, RunControl
from flip.runs.folder import RunFolder
from flip.runs.summary import Summary
from flip.server.broadcast import Member


class Simulation:
    def __init__(self, server: ServerSide, control: RunControl, folder: RunFolder, observer: Observer) -> None:
        self._server = server
        self._control = control
        self._folder = folder
        self._observer = observer

    def run(self) -> Summary:
        """From wherever the folder stands to the last round."""
        server = self._server
        summary = server.begin(self._folder)
        train = server.checkpoint.tokenize(server.preview.task.train)
        if server.config.engine == "local":
            shards = [train.select(shard) for shard in server.preview.shards]
            start = self._announce(train, summary, workers=1)
            for shard in shards:  # any frozen layers run now, so that their time is not taken for that of steps
                server.model.learner.prepare(shard)
                self._control.stop_if_asked()
            return self._coordinate(self._local_grid(shards, Pace(start)), summary, None)
        with ray_grid(self._workload(train), server.config) as grid:
            return self._coordinate(grid, summary, Pace(self._announce(train, summary, workers=grid.workers)))

    def _coordinate(self, grid: LocalGrid, summary: Summary, pace: Pace | None) -> Summary:
        coordinator = self._server.coordinator(
            proposal=self._server.proposals(self._control.run_id),
            members={node: Member(node=node, title=f"client {node}") for node in grid.get_node_ids()},
            summary=summary,
            folder=self._folder,
            control=self._control,
            observer=self._observer,
            pace=pace,
        )
        run_server_app(coordinator, grid)
        return coordinator.summary

    def _local_grid(self, shards: list[Examples], pace: Pace) -> LocalGrid:
        def stepped(client: int) -> None:
            pace.step()
            self._control.publish(pace.progress())
            self._observer.stepped(client, pace.progress())
            self._control.stop_if_asked()

        model = self._server.model
        clients = {
            number: Client.holding(
                shard,
                number=number,
                learner=model.learner,
                ledger=self._control.ledger(number),
                on_step=partial(stepped, number),
            )
            for number, shard in enumerate(shards, start=1)
        }
        if gains_by_pairing(self._server.preview, model.learner):
            return PairedGrid(clients, [model.learner, model.another_learner()])
        return LocalGrid(create_client_app(lambda context: clients[context.node_id]), len(clients))

    def _workload(self, train: Examples) -> Workload:
        server = self._server
        return Workload(
            model=hub.model_folder(server.checkpoint.reference, weights=True),
            max_length=server.config.max_length,
            objective=server.preview.task.objective,
            recipe=server.model.recipe,
            token_budget=server.config.token_budget,
            train=train,
            shards=server.preview.shards,
            control=self._control,
        )

    def _announce(self, train: Examples, summary: Summary, *, workers: int) -> Progress:
        """Tells the whole time, and returns that of the steps."""
        server, start = self._server, self._server.progress(summary)
        evaluated = sum(len(examples.tokens) for examples in server.model.evaluation.values())
        seconds = estimate_seconds(
            server.model.learner,
            like=train,
            # Workers on processors share the cores that this estimate is measured on.
            steps=(start.steps - start.steps_done) // (workers if server.preview.device.type == "cuda" else 1),
            batch_size=summary.batch_size,
            evaluated_tokens=evaluated * (server.config.rounds - summary.rounds),
        )
        whole = start.model_copy(update={"seconds_left": seconds + frozen_seconds(server.model.learner, train)})
        self._control.publish(whole)
        self._observer.starting(summary, whole)
        return start.model_copy(update={"seconds_left": seconds})
