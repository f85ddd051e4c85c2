"""RunConfig: the whole request for a run. Flags, TOML files and Python all build this one object."""

import os
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from flip.config.text import explain, read_toml
from flip.engine.recipe import MAX_LORA_RANK, MAX_REPEATS, Clipping, Head, LearnerName, Precision, Recipe, TrainMode
from flip.engine.settings import DEVICE_PATTERN, OptimizerName, OptimizerSettings, default_learning_rate
from flip.errors import InputError
from flip.mechanism import Accountant, Adjacency, Budget, Mechanism, NoiseName, Sampler, choose_mechanism

TaskName = Literal["demo", "sst2", "qnli", "qqp", "mnli", "rte", "mrpc", "cola", "stsb", "wnli"]
Partition = Literal["iid", "linear", "square", "exponential", "dirichlet"]
Positive = Annotated[float, Field(gt=0)]

DEFAULT_EPSILON = 6.0
DEFAULT_DELTA = 1e-6
DEFAULT_BATCH_SIZE = 256
DEMO_MODEL = "google/bert_uncased_L-2_H-128_A-2"
GLUE_MODEL = "google-bert/bert-base-uncased"
FILE_JOINER = " + "

_RIVALS = [("epsilon", "no_privacy"), ("local_epochs", "local_steps")]
_FILE_SETTINGS = ["eval_data", "text_column", "pair_column", "label_column", "client_column", "labels"]


class RunConfig(BaseModel):
    """Each field is a flag and a TOML key. One left as None is filled in when the run is prepared."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    task: TaskName = "demo"
    glue_dir: Path | None = None
    data: Path | tuple[Path, ...] | None = None  # takes the place of task; several files are a client each
    eval_data: Path | None = None
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    client_column: str | None = None
    labels: tuple[str, ...] | None = None
    max_length: int = Field(128, ge=8)
    max_examples: int | None = Field(None, ge=1)
    max_eval_examples: int | None = Field(None, ge=1)

    model: str | None = Field(None, min_length=1)
    train: TrainMode = "full"
    head: Literal["auto", Head] = "auto"
    layers: int | None = Field(None, ge=1)
    lora_rank: int | None = Field(None, ge=1, le=MAX_LORA_RANK)

    clients: int = Field(4, ge=1, le=10_000)
    partition: Partition = "iid"
    dirichlet_alpha: Positive = 0.5
    rounds: int = Field(5, ge=1, le=100_000)
    local_epochs: float | None = Field(None, gt=0, le=1e6)
    local_steps: int | None = Field(None, ge=1)
    fraction: float = Field(1.0, gt=0, le=1)
    quorum: int | None = Field(None, ge=1)
    round_timeout: Positive | None = None

    epsilon: Positive | tuple[Positive, ...] | None = None
    delta: float = Field(DEFAULT_DELTA, gt=0, lt=1)
    batch_size: int | None = Field(None, ge=1)
    # Bounded so that the noise can neither underflow nor overflow in float32.
    clip_norm: float = Field(1.0, ge=1e-6, le=1e12)
    accountant: Accountant = "pld"
    sampler: Sampler | None = None
    adjacency: Adjacency = "add-remove"
    clipping: Clipping = "global"
    noise: NoiseName = "independent"
    bands: int | None = Field(None, ge=1)
    no_privacy: bool = False

    learner: LearnerName = "backprop"
    repeats: int | None = Field(None, ge=1, le=MAX_REPEATS)
    optimizer: OptimizerName = "adam"
    learning_rate: Positive | None = None
    momentum: float | None = Field(None, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    reset_moments: bool = False

    out: Path | None = None
    seed: int = Field(0, ge=0, lt=2**63)
    device: str = Field("auto", pattern=DEVICE_PATTERN)
    token_budget: int | None = Field(None, ge=1)
    precision: Precision = "fp32"
    engine: Literal["local", "ray"] = "local"
    pause: bool = False
    dry_run: bool = False

    deployment: Path | None = None  # the server's folder, for a run on sites; flip submit sets it
    sites: tuple[str, ...] | None = None  # of a deployment, in the order of their client numbers

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(explain(error, RunConfig.model_fields)) from None

    @classmethod
    def from_file(cls, path: Path | str, /, **overrides: Any) -> Self:
        """Read a TOML file. An override replaces the file's value, and the file's rival to it."""
        settings = read_toml(Path(path))
        for pair in [*_RIVALS, ("task", "data")]:
            if any(overrides.get(name) for name in pair):
                settings = {name: value for name, value in settings.items() if name not in pair}
        return cls(**settings | overrides)

    def to_toml(self) -> str:
        return tomli_w.dumps(self._chosen())

    def to_command(self) -> str:
        chosen = self._chosen()
        words = ["flip", "submit", chosen.pop("deployment")] if self.deployment else ["flip", "simulate"]
        for name, value in chosen.items():
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
        return shlex.join(words)

    def _chosen(self) -> dict[str, Any]:
        given = self.model_dump(mode="json", exclude_unset=True)
        return {name: value for name, value in given.items() if value is not None and value is not False}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.model_dump(exclude_unset=True) | changes)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_a_stray_switch(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would read `epsilon = true` as 1."""
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise ValueError("it takes a value, and is no switch")
        return value

    @field_validator("epsilon", "labels", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) and "," in value else value

    @field_validator("sites", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("data", mode="before")
    @classmethod
    def _list_files(cls, value: Any) -> Any:
        """Commas separate files, unless a file has them in its name."""
        if not isinstance(value, str | Path | list | tuple):
            return value
        files = [
            file
            for given in ([value] if isinstance(value, str | Path) else value)
            for file in ([given] if os.path.lexists(Path(str(given)).expanduser()) else str(given).split(","))
        ]
        if len(set(map(os.path.realpath, files))) < len(files):
            raise InputError("data names one file twice, which would put its examples in two clients: name it once")
        return files[0] if len(files) == 1 else files or None

    @field_validator("model", mode="before")
    @classmethod
    def _allow_a_path(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @model_validator(mode="before")
    @classmethod
    def _suit_the_learner(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Inside the encoder the forward learner is hundreds of times slower."""
        return {"train": "head"} | settings if settings.get("learner") == "forward" else settings

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for one, other in _RIVALS:
            if getattr(self, one) and getattr(self, other):
                raise InputError(f"{one} and {other} are both set: keep one of them")
        awaits_count = (self.data_names_clients or self.deployment) and "clients" not in self.model_fields_set
        if isinstance(self.epsilon, tuple) and len(self.epsilon) not in (1, self.clients) and not awaits_count:
            raise InputError(
                f"epsilon has {len(self.epsilon)} values for {self.clients} clients: give one, or one for each"
            )
        if self.data and self.task != "demo":
            raise InputError(f"data and task {self.task!r} are both set: keep one of them")
        if self.client_column and len(self.data_files) > 1:
            raise InputError("client_column is set, but each of the data files is a client already: keep one of them")
        if self.data_names_clients and self.partition != "iid":
            raise InputError(f"partition is {self.partition!r}, but the data says who holds each row: leave it out")
        if self.sites and not self.deployment:
            raise InputError("sites names a deployment's sites: use flip submit")
        if not (self.data or self.deployment) and (stray := [name for name in _FILE_SETTINGS if getattr(self, name)]):
            raise InputError(f"{stray[0]} describes a file of your own, but data is not set: give --data FILE")
        if self.layers and self.train == "head":
            raise InputError(f"layers is {self.layers}, but train 'head' trains no layer: keep one of them")
        if self.lora_rank and self.train != "lora":
            raise InputError(f"lora_rank is set, but train is {self.train!r}: give --train lora")
        if self.repeats and self.learner != "forward":
            raise InputError(f"repeats is set, but learner is {self.learner!r}: give --learner forward")
        if self.learner == "forward" and self.precision == "bf16":
            raise InputError("learner 'forward' takes differences of losses, which bf16 cannot resolve: use fp32")
        if self.noise != "independent" and self.optimizer == "sgd" and self.weight_decay and not self.learning_rate:
            raise InputError(f"noise {self.noise!r} is shaped by weight_decay times learning_rate: set learning_rate")
        self.mechanism()  # refuses a pairing that no accountant covers
        return self

    @property
    def data_name(self) -> str:
        """Runs count as sharing data by this name: a fingerprint would say too much in a shareable folder."""
        if self.deployment:
            return f"the sites of {os.path.realpath(self.deployment)}"
        return FILE_JOINER.join(sorted(map(os.path.realpath, self.data_files))) or self.task

    @property
    def data_files(self) -> tuple[Path, ...]:
        return (self.data,) if isinstance(self.data, Path) else self.data or ()

    @property
    def data_names_clients(self) -> bool:
        """Whether the files, and not a partition, decide how many clients there are and what each holds."""
        return len(self.data_files) > 1 or self.client_column is not None

    @property
    def clients_a_round(self) -> int:
        return max(1, int(self.fraction * self.clients + 0.5))

    def mechanism(self) -> Mechanism:
        # Adam rescales every coordinate, so its correlated noise is shaped for plain running sums.
        is_sgd = self.optimizer == "sgd"
        return choose_mechanism(
            accountant=self.accountant,
            sampler=self.sampler,
            adjacency=self.adjacency,
            noise=self.noise,
            bands=self.bands,
            momentum=(self.momentum or 0.0) if is_sgd and not self.reset_moments else 0.0,
            weight_scale=1 - (self.learning_rate or 0) * self.weight_decay if is_sgd else 1.0,
        )

    def recipe(self) -> Recipe:
        chosen = self.model_dump(include={field.name for field in fields(Recipe)}, exclude_none=True)
        if self.head == "auto":
            chosen["head"] = "classifier" if self.train == "full" else "mean"
        return Recipe(**chosen)

    def optimizer_settings(self, *, width: int) -> OptimizerSettings:
        """With defaults for a model of this width."""
        usual_momentum = 0.9 if self.optimizer == "adam" else 0.0
        return OptimizerSettings(
            name=self.optimizer,
            learning_rate=self.learning_rate
            or default_learning_rate(self.optimizer, self.train, width=width, private=not self.no_privacy),
            momentum=usual_momentum if self.momentum is None else self.momentum,
            weight_decay=self.weight_decay,
            keep_moments=not self.reset_moments,
        )

    def budget(self, client: int) -> Budget:
        """The budget of one client of a private run. Clients count from 1."""
        values = self.epsilon if isinstance(self.epsilon, tuple) else (self.epsilon or DEFAULT_EPSILON,)
        return Budget(epsilon=values[client - 1 if len(values) > 1 else 0], delta=self.delta)
