"""What every runtime sets up for the server: its model, its first summary, and a coordinator that shows progress."""

import platform
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib.metadata import version
from typing import Any

from flip.errors import RunError
from flip.federation.observer import Observer
from flip.federation.resolve import Preview
from flip.models import hub
from flip.models.checkpoint import Checkpoint
from flip.protocol.messages import Blueprint, Proposal
from flip.protocol.training_request import Receipt, Terms
from flip.runs.control import Pace, Progress, RunControl
from flip.runs.folder import Origin, RunFolder
from flip.runs.summary import Summary
from flip.server.broadcast import Member
from flip.server.coordinator import Coordinator, chosen_clients
from flip.server.global_model import GlobalModel

_RECORDED_PACKAGES = ["flip-dp", "torch", "transformers", "flwr", "dp-accounting", "numpy", "scipy"]


class ServerSide:
    """Making one checks all that is left to check, and writes nothing."""

    def __init__(self, preview: Preview, origin: Origin | None = None) -> None:
        self.preview = preview
        config = preview.config
        self.checkpoint = checkpoint = Checkpoint(preview.planned.model, config.max_length)
        self.model = GlobalModel(
            checkpoint,
            preview.task,
            config.recipe(),
            seed=config.seed,
            device=preview.device,
            token_budget=config.token_budget,
        )
        if origin and origin.centre:
            self.model.use_centre(origin.centre)
        if origin and origin.frozen_digest and origin.frozen_digest != self.digest:
            raise RunError(f"model {checkpoint.reference!r} has other weights than when the run began: restore them")
        self._optimizer = optimizer = config.optimizer_settings(width=checkpoint.width)
        self.config = config.replace(
            model=checkpoint.reference, learning_rate=optimizer.learning_rate, momentum=optimizer.momentum
        )

    @cached_property
    def digest(self) -> str:
        return Blueprint.digest_of(hub.model_folder(self.checkpoint.reference, weights=True))

    def proposals(self, run_id: str, blueprint: Blueprint | None = None) -> Callable[[int], Proposal]:
        def proposal(client: int) -> Proposal:
            terms = Terms.from_config(self.config, client)
            return Proposal(run_id=run_id, client=client, terms=terms, optimizer=self._optimizer, blueprint=blueprint)

        return proposal

    def begin(self, folder: RunFolder, **first_time: object) -> Summary:
        """From wherever the folder stands. `first_time` goes into the summary of a run that has none yet."""
        preview = self.preview
        summary = folder.current_summary(preview.unstarted(folder.path).changed(**first_time))
        summary = summary.changed(status="running", error=None, diverged=False, backend=preview.planned.backend)
        folder.write_summary(summary)
        recipe = self.model.recipe
        has_frozen = recipe.train != "full" or recipe.layers is not None
        folder.write_origin(Origin(centre=recipe.centre, frozen_digest=self.digest if has_frozen else None))
        folder.write_environment(self._environment())
        return summary

    def progress(self, summary: Summary) -> Progress:
        """With no estimate of the time."""
        rounds = range(1, self.config.rounds + 1)
        in_all = sum(self._steps_a_round(client) for round in rounds for client in chosen_clients(self.config, round))
        return Progress(
            steps_done=min(in_all, sum(each.steps for each in summary.clients)), steps=in_all, seconds_left=0
        )

    def coordinator(
        self,
        *,
        proposal: Callable[[int], Proposal],
        members: Mapping[int, Member],
        summary: Summary,
        folder: RunFolder,
        control: RunControl,
        observer: Observer,
        pace: Pace | None,
    ) -> Coordinator:
        """`pace` is for clients that train out of sight: it then moves with each release."""

        def released(receipt: Receipt) -> None:
            if pace:
                pace.step(self._steps_a_round(receipt.client))
                control.publish(pace.progress())
                observer.advanced(pace.progress())
                control.stop_if_asked()

        def waiting(absent: list[str]) -> None:
            control.stop_if_asked()
            observer.waiting(absent)

        return Coordinator(
            config=self.config,
            proposal=proposal,
            members=members,
            folder=folder,
            model=self.model,
            summary=summary,
            on_change=observer.changed,
            on_release=released,
            on_wait=waiting,
        )

    def _steps_a_round(self, client: int) -> int:
        return self.preview.planned.clients[client - 1].planned_steps // self.config.rounds

    def _environment(self) -> dict[str, Any]:
        disabled = self.model.learner.kernels.disabled
        return {
            "versions": {
                "python": platform.python_version(),
                **{package: version(package) for package in _RECORDED_PACKAGES},
            },
            "platform": platform.platform(),
            "device": str(self.preview.device),
            "backend": self.preview.planned.backend,
            **({"disabled_kernels": ", ".join(disabled)} if disabled else {}),
            "model_revision": self.checkpoint.revision,
        }
