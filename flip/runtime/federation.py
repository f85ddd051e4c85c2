"""Puts a server and its clients together in this process, around one model."""

import platform
from functools import partial
from importlib.metadata import version
from typing import Any

from flip.clients.app import create_client_app
from flip.clients.client import Client
from flip.engine.examples import Examples
from flip.engine.settings import OptimizerSettings, default_learning_rate
from flip.runs import RunFolder
from flip.runtime.control import Pace, Progress, RunControl
from flip.runtime.estimate import estimate_seconds
from flip.runtime.local_grid import run_in_process
from flip.runtime.observer import Observer
from flip.runtime.preview import Preview
from flip.server.app import create_server_app
from flip.server.coordinator import Coordinator, chosen_clients
from flip.server.global_model import GlobalModel
from flip.summary import Summary
from flip.tasks.models import Checkpoint

_RECORDED_PACKAGES = ["flip-dp", "torch", "transformers", "flwr", "dp-accounting", "numpy", "scipy"]


class LocalFederation:
    """Making one checks all that is left to check, and writes nothing."""

    def __init__(self, preview: Preview) -> None:
        self._preview = preview
        config = preview.config
        self._checkpoint = checkpoint = Checkpoint(preview.planned.model, config.max_length)
        self._model = GlobalModel(
            checkpoint,
            preview.task,
            config.recipe(),
            seed=config.seed,
            device=preview.device,
            token_budget=config.token_budget,
        )
        usual_momentum = 0.9 if config.optimizer == "adam" else 0.0
        self._optimizer = OptimizerSettings(
            name=config.optimizer,
            learning_rate=config.learning_rate
            or default_learning_rate(config.optimizer, width=checkpoint.width, private=not config.no_privacy),
            momentum=usual_momentum if config.momentum is None else config.momentum,
            weight_decay=config.weight_decay,
        )
        self.config = config.replace(
            model=checkpoint.reference, learning_rate=self._optimizer.learning_rate, momentum=self._optimizer.momentum
        )

    def run(self, control: RunControl, folder: RunFolder, observer: Observer) -> Summary:
        """From wherever the folder stands to the last round."""
        preview = self._preview
        summary = folder.current_summary(preview.unstarted(folder.path))
        summary = summary.changed(status="running", error=None, diverged=False, backend=preview.planned.backend)
        folder.write_summary(summary)
        folder.write_environment(self._environment())

        train = self._checkpoint.tokenize(preview.task.train)
        pace = self._pace(train, summary)
        control.publish(pace.progress())
        observer.starting(summary, pace.progress())

        def stepped(client: int) -> None:
            pace.step()
            control.publish(pace.progress())
            observer.stepped(client, pace.progress())
            if control.stop_requested():
                raise KeyboardInterrupt

        clients = {
            number: Client(
                number=number,
                examples=train.select(shard),
                learner=self._model.learner,
                ledger=control.ledger(number),
                on_step=partial(stepped, number),
            )
            for number, shard in enumerate(preview.shards, start=1)
        }
        coordinator = Coordinator(
            run_id=control.run_id,
            config=self.config,
            optimizer=self._optimizer,
            folder=folder,
            model=self._model,
            summary=summary,
            on_change=observer.changed,
        )
        run_in_process(
            create_server_app(lambda _: coordinator),
            create_client_app(lambda context: clients[context.node_id]),
            clients=len(clients),
        )
        return coordinator.summary

    def _pace(self, train: Examples, summary: Summary) -> Pace:
        rounds = self.config.rounds
        a_round = {client.client: client.planned_steps // rounds for client in self._preview.planned.clients}
        in_all = sum(a_round[client] for round in range(1, rounds + 1) for client in chosen_clients(self.config, round))
        done = min(in_all, sum(client.steps for client in summary.clients))
        evaluated = sum(len(examples.tokens) for examples in self._model.evaluation.values())
        seconds = estimate_seconds(
            self._model.learner,
            like=train,
            steps=in_all - done,
            batch_size=summary.batch_size,
            evaluated_tokens=evaluated * (rounds - summary.rounds),
        )
        return Pace(Progress(steps_done=done, steps=in_all, seconds_left=seconds))

    def _environment(self) -> dict[str, Any]:
        return {
            "versions": {
                "python": platform.python_version(),
                **{package: version(package) for package in _RECORDED_PACKAGES},
            },
            "platform": platform.platform(),
            "device": str(self._preview.device),
            "backend": self._preview.planned.backend,
            "model_revision": self._checkpoint.revision,
        }
