"""The questions of the Plan page. Every key starts with `plan_`, which keeps the answers across pages."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

import streamlit as st

from flip.config import DEFAULT_BATCH_SIZE, DEFAULT_DELTA, DEFAULT_EPSILON, Partition, RunConfig, TaskName
from flip.engine.recipe import DEFAULT_LORA_RANK, DEFAULT_REPEATS, Clipping, Head, LearnerName, Precision, TrainMode
from flip.errors import InputError
from flip.mechanism import ADJACENCIES_OF, MAX_BANDS, Accountant, NoiseName, Sampler
from flip.report import glossary

OWN_FILE = "own file"
_TASK_NAMES = {"demo": "Demo (synthetic reviews)", OWN_FILE: "My own file"}
_EPSILON_STOPS = [0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 10.0, 15.0, 20.0, 30.0, 50.0]
_PARTITIONS = {
    "iid": "Equal",
    "linear": "Growing linearly",
    "square": "Growing as squares",
    "exponential": "Growing exponentially",
    "dirichlet": "Skewed labels",
}
_WAYS = ["One epsilon", "One per client", "From a risk", "No privacy"]
_BANDS_FOR_A_RISK = 4
_DEFAULTS: dict[str, Any] = {
    "rows": 1,
    "clients": RunConfig().clients,
    "rounds": RunConfig().rounds,
    "local_epochs": 1.0,
    "epsilon": DEFAULT_EPSILON,
    "detection": 5.0,
    "delta": DEFAULT_DELTA,
    "batch_size": DEFAULT_BATCH_SIZE,
    "lora_rank": DEFAULT_LORA_RANK,
    "repeats": DEFAULT_REPEATS,
}


@dataclass(frozen=True)
class Answers:
    settings: dict[str, Any]
    rows_a_person: int
    detection: float | None  # if given, epsilon is to follow from it


def ask() -> Answers:
    for name, value in _DEFAULTS.items():
        st.session_state.setdefault(f"plan_{name}", value)
    with st.container(border=True):
        st.subheader("1. What is protected")
        settings = _ask_data()
        rows = st.number_input(
            "Most rows from one person", min_value=1, key="plan_rows", help="The guarantee is for one row of the data."
        )
    with st.container(border=True):
        st.subheader("2. How strongly")
        privacy, detection = _ask_privacy()
    with st.container(border=True):
        st.subheader("3. The federation")
        settings |= privacy | _ask_federation(divided=_names_clients(settings))
    with st.expander("How the model is trained"):
        settings |= _ask_training()
    return Answers(_answered(settings), rows, detection)


def _answered(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value not in ("", None)}


def _ask_data() -> dict[str, Any]:
    tasks = ["demo", OWN_FILE, *get_args(TaskName)[1:]]
    task = st.selectbox("Data", tasks, format_func=lambda name: _TASK_NAMES.get(name, f"GLUE {name}"), key="plan_task")
    if task == "demo":
        return {"task": task}
    if task != OWN_FILE:
        return {"task": task, "glue_dir": _text("GLUE folder", "glue_dir", "FLIP_GLUE_DIR, or else download it")}
    settings = {"data": _text("File on this machine", "data", "reviews.csv, or a file for each client with commas")}
    with st.expander("Columns and evaluation"):
        for name in ("text_column", "pair_column", "label_column"):
            settings[name] = _text(name.replace("_", " ").capitalize(), name, "found from the file")
        settings["client_column"] = _text("Column that names each row's client", "client_column", "none")
        settings["labels"] = _text("Labels, with commas", "labels", "those in the file")
        settings["eval_data"] = _text("Public evaluation file", "eval_data", "hold out some rows, unprotected")
    return settings


def _ask_privacy() -> tuple[dict[str, Any], float | None]:
    way = st.radio("Set the budget as", _WAYS, horizontal=True, key="plan_way")
    settings: dict[str, Any] = {"no_privacy": way == "No privacy"}
    detection = None
    if way == "One epsilon":
        settings["epsilon"] = _ask_epsilon()
    elif way == "One per client":
        st.session_state.setdefault("plan_epsilons", ", ".join(["6"] * st.session_state["plan_clients"]))
        settings["epsilon"] = _text("Epsilon of each client, with commas", "epsilons", "") or "none"
    elif way == "From a risk":
        label = "Most that an attacker may detect at 1% false alarms (%)"
        detection = st.number_input(label, 1.1, 99.0, step=0.5, format="%g", key="plan_detection") / 100

    left, right = st.columns(2)
    settings["batch_size"] = left.number_input(
        "Batch size", min_value=1, step=50, key="plan_batch_size", help="Examples in one training step."
    )
    if way == "No privacy":
        return settings, None
    settings["delta"] = right.number_input(
        "Delta",
        step=1e-7,
        format="%g",
        key="plan_delta",
        help="The chance that epsilon fails. Keep it below 1 / examples.",
    )
    return settings | _ask_mechanism(bands_needed=detection is not None), detection


def _ask_mechanism(*, bands_needed: bool) -> dict[str, Any]:
    """Each question offers only what the answers before it allow."""
    shown = st.container()
    with st.expander("Noise and clipping"):
        settings = _ask_noise(bands_needed=bands_needed)
        clipping = _choose("Clipping", "clipping", get_args(Clipping))
        st.caption(glossary.CLIPPINGS[clipping])
    with shown:
        accountants = [each for each in get_args(Accountant) if not settings or each != "fsrdp"]
        accountant = _choose("Accountant", "accountant", accountants, format_func=str.upper)
        sampler = RunConfig(accountant=accountant, **settings).mechanism().sampler
        st.caption(f"{glossary.ACCOUNTANTS[accountant]} Its sampler is **{sampler}**. {glossary.SAMPLERS[sampler]}")
        adjacency = _choose("Adjacency", "adjacency", ADJACENCIES_OF[sampler])
        st.caption(f"Hides {glossary.ADJACENCIES[adjacency]}.")
    return settings | {"accountant": accountant, "adjacency": adjacency} | _unless_default(clipping=clipping)


def _ask_noise(*, bands_needed: bool) -> dict[str, Any]:
    noise = _choose("Noise", "noise", get_args(NoiseName))
    st.caption(glossary.NOISES[noise])
    if noise == "independent":
        return {}
    samplers: list[Sampler] = ["cyclic", "epochs"] if noise == "bsr" else ["epochs"]
    sampler = _choose("Sampler", "sampler", samplers)
    if bands_needed and st.session_state.get("plan_bands") is None:
        # The best bands follow from epsilon, and here epsilon is to follow from the bands.
        st.session_state["plan_bands"] = _BANDS_FOR_A_RISK
    st.session_state.setdefault("plan_bands", None)
    bands = st.number_input("Bands", 1, MAX_BANDS, placeholder="by expected error", key="plan_bands")
    return {"noise": noise, "sampler": sampler, "bands": bands}


def _ask_training() -> dict[str, Any]:
    train = _choose("What is trained", "train", get_args(TrainMode))
    st.caption(f"Trains {glossary.TRAINED[train]}.")
    settings = {"train": train, "head": _choose("Head", "head", ["auto", *get_args(Head)])}
    if train != "head":
        st.session_state.setdefault("plan_layers", None)
        settings["layers"] = st.number_input("Top layers trained", min_value=1, placeholder="all", key="plan_layers")
    if train == "lora":
        settings["lora_rank"] = st.number_input("LoRA rank", min_value=1, key="plan_lora_rank")
    settings["learner"] = _choose("Learner", "learner", get_args(LearnerName), on_change=_suit_the_learner)
    st.caption(glossary.LEARNERS[settings["learner"]])
    if settings["learner"] == "backprop":
        return _unless_default(**settings, precision=_choose("Precision", "precision", get_args(Precision)))
    repeats = st.number_input("Repeats", min_value=1, key="plan_repeats")
    return _unless_default(**settings) | {"train": train, "repeats": repeats}  # this learner has another default train


def _suit_the_learner() -> None:
    if st.session_state["plan_learner"] == "forward":
        st.session_state["plan_train"] = "head"


def _ask_epsilon() -> float:
    """A logarithmic slider and a box for an exact value, kept in step."""
    state = st.session_state
    state["epsilon_slider"] = state["plan_epsilon"]
    slider, box = st.columns([3, 1], vertical_alignment="center")
    slider.select_slider(
        "Epsilon: strong up to 1, reasonable up to 10",
        sorted({*_EPSILON_STOPS, state["plan_epsilon"]}),
        format_func="{:g}".format,
        key="epsilon_slider",
        on_change=lambda: state.update(plan_epsilon=state["epsilon_slider"]),
    )
    return box.number_input("Epsilon", step=0.5, format="%g", key="plan_epsilon")


def _names_clients(data: dict[str, Any]) -> bool:
    with suppress(InputError):  # which the page explains once it has all the answers
        return RunConfig(**_answered(data)).data_names_clients
    return False


def _ask_federation(*, divided: bool) -> dict[str, Any]:
    shares: dict[str, Any] = {}
    if divided:
        st.caption("The data says which clients there are, and what each holds.")
    else:
        left, right = st.columns(2)
        shares["clients"] = left.number_input("Clients", min_value=1, key="plan_clients")
        shares["partition"] = right.selectbox(
            "Shares", get_args(Partition), format_func=_PARTITIONS.__getitem__, key="plan_partition"
        )
    left, right = st.columns(2)
    return shares | {
        "rounds": left.number_input("Rounds", min_value=1, key="plan_rounds"),
        "local_epochs": right.number_input(
            "Passes over the data a round", step=0.5, format="%g", key="plan_local_epochs"
        ),
        "model": _text("Model: a hub name or a folder", "model", "a 2-layer BERT for the demo, else bert-base"),
        "pause": st.checkbox("Pause after each round, for me to continue or stop", key="plan_pause"),
    }


def _text(label: str, name: str, placeholder: str) -> str:
    return st.text_input(label, placeholder=placeholder, key=f"plan_{name}").strip()


def _choose(label: str, name: str, choices: Sequence[str], **options: Any) -> Any:
    """An earlier answer that is no longer on offer gives way to the first choice."""
    if st.session_state.get(key := f"plan_{name}") not in choices:
        st.session_state[key] = choices[0]
    return st.radio(label, choices, horizontal=True, key=key, **options)


def _unless_default(**settings: Any) -> dict[str, Any]:
    """Keeps the offered command short."""
    return {name: value for name, value in settings.items() if value != RunConfig.model_fields[name].default}
