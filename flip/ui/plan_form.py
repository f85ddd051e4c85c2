"""The questions of the Plan page. Every key starts with `plan_`, which keeps the answers across pages."""

from dataclasses import dataclass
from typing import Any, get_args

import streamlit as st

from flip.analysis import prose
from flip.config import DEFAULT_BATCH_SIZE, DEFAULT_DELTA, DEFAULT_EPSILON, Partition, RunConfig, TaskName
from flip.mechanism import ADJACENCIES_OF, Accountant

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
_DEFAULTS: dict[str, Any] = {
    "rows": 1,
    "clients": RunConfig().clients,
    "rounds": RunConfig().rounds,
    "local_epochs": 1.0,
    "epsilon": DEFAULT_EPSILON,
    "detection": 5.0,
    "delta": DEFAULT_DELTA,
    "batch_size": DEFAULT_BATCH_SIZE,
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
        settings |= privacy | _ask_federation()
    return Answers({name: value for name, value in settings.items() if value not in ("", None)}, rows, detection)


def _ask_data() -> dict[str, Any]:
    tasks = ["demo", OWN_FILE, *get_args(TaskName)[1:]]
    task = st.selectbox("Data", tasks, format_func=lambda name: _TASK_NAMES.get(name, f"GLUE {name}"), key="plan_task")
    if task == "demo":
        return {"task": task}
    if task != OWN_FILE:
        return {"task": task, "glue_dir": _text("GLUE folder", "glue_dir", "FLIP_GLUE_DIR, or else download it")}
    settings = {"data": _text("File on this machine", "data", "reviews.csv")}
    with st.expander("Columns and evaluation"):
        for name in ("text_column", "pair_column", "label_column"):
            settings[name] = _text(name.replace("_", " ").capitalize(), name, "found from the file")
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
    accountant = st.radio(
        "Accountant", get_args(Accountant), format_func=str.upper, horizontal=True, key="plan_accountant"
    )
    sampler = RunConfig(accountant=accountant).mechanism().sampler
    st.caption(f"{prose.ACCOUNTANTS[accountant]} Its sampler is **{sampler}**. {prose.SAMPLERS[sampler]}")
    adjacency = st.radio("Adjacency", ADJACENCIES_OF[sampler], horizontal=True, key="plan_adjacency")
    st.caption(f"Hides {prose.ADJACENCIES[adjacency]}.")
    return settings | {"accountant": accountant, "adjacency": adjacency}, detection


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


def _ask_federation() -> dict[str, Any]:
    left, right = st.columns(2)
    return {
        "clients": left.number_input("Clients", min_value=1, key="plan_clients"),
        "partition": right.selectbox(
            "Shares", get_args(Partition), format_func=_PARTITIONS.__getitem__, key="plan_partition"
        ),
        "rounds": left.number_input("Rounds", min_value=1, key="plan_rounds"),
        "local_epochs": right.number_input(
            "Passes over the data a round", step=0.5, format="%g", key="plan_local_epochs"
        ),
        "model": _text("Model: a hub name or a folder", "model", "a 2-layer BERT for the demo, else bert-base"),
        "pause": st.checkbox("Pause after each round, for me to continue or stop", key="plan_pause"),
    }


def _text(label: str, name: str, placeholder: str) -> str:
    return st.text_input(label, placeholder=placeholder, key=f"plan_{name}").strip()
