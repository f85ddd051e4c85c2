"""The planner on the Plan page: the predicted score, and a recommendation that one click applies."""

from pathlib import Path
from typing import Any

import streamlit as st

from flip.config import RunConfig
from flip.formatting.document import markdown_text
from flip.planner import advice, tables
from flip.planner.advice import OutsideFit, Prediction
from flip.planner.fit import Fit, learning_settings, read_fit, shipped_fit
from flip.planner.forecast import read_shape
from flip.planner.options import Caps, Option

# The form has a question for these. Other recommended settings are held beside it.
_ASKED = ("model", "train", "head", "layers", "lora_rank", "learner", "repeats", "clipping", "batch_size")
# Held settings were chosen for these answers, and lapse when one changes.
_PREMISES = ("plan_model", "plan_train", "plan_local_epochs")


def ask_for_fit() -> None:
    with st.expander("Predictions"):
        st.text_input(
            "A fit of your own: the folder that flip plan fit wrote",
            placeholder="flip's own, for GLUE sst2",
            key="plan_fit",
        )


def chosen_fit(config: RunConfig) -> Fit | None:
    if config.no_privacy:
        return None
    if path := st.session_state.get("plan_fit", "").strip():
        return read_fit(Path(path).expanduser())
    return None if config.data else shipped_fit(config.task)


def with_applied(settings: dict[str, Any]) -> dict[str, Any]:
    premises, held = st.session_state.get("applied_advice", (None, {}))
    if premises != _premises():
        st.session_state.pop("applied_advice", None)
        return settings
    return {name: value for name, value in settings.items() if name != "local_epochs"} | dict(held)


def show_prediction(fit: Fit, config: RunConfig, sizes: list[int]) -> str:
    """Returns what should be said about it."""
    label = f"Predicted {tables.metric_name(fit.setup.metric)}"
    try:
        prediction = advice.predict(fit, config, sizes)
    except OutsideFit as reason:
        st.metric(label, "Unknown")
        return markdown_text(f"No prediction: {reason}.")
    st.metric(label, tables.score_range(prediction), help=" ".join(tables.evidence(fit)) or None)
    return markdown_text(" ".join([f"The prediction is {prediction.outcome.score:.1%}.", *prediction.caveats]))


def show_recommendation(fit: Fit, config: RunConfig, sizes: list[int]) -> None:
    """Among runs that need no more compute than the chosen one."""
    unasked = {name for variant in fit.variants for name in variant.settings}
    free = RunConfig(**config.model_dump(exclude_unset=True, exclude=unasked))
    chosen = Option(config, tuple(sizes), read_shape(str(config.model)), fit.variants[0].length)
    waiting = st.empty()
    try:
        # Each drawing lets a new answer in the form cut the search short.
        best = advice.frontier(
            fit,
            advice.fitted_options(fit, free, sizes),
            Caps(flops=chosen.cost.flops),
            on_try=lambda: waiting.caption("Looking for the best settings for this much compute..."),
        )
    except OutsideFit as reason:
        waiting.caption(markdown_text(f"No recommendation: {reason}."))
        return
    with waiting.container(border=True):
        if _is_as_good(fit, config, sizes, best[-1]):
            st.write("**These settings are the best that the fit knows for this much compute.**")
        else:
            described = markdown_text(tables.describe(best[-1], fit.setup.metric))
            st.write(f"**Best of the fit's models, for no more compute:** {described}")
            st.button("Apply the recommendation", on_click=_apply, args=(best[-1],))
        with st.expander("What more compute buys, and how far to trust this"):
            st.table(tables.frontier_rows(best, fit.setup.metric), hide_index=True)
            sentences = [tables.frontier_sentence(best), *best[-1].caveats, *tables.evidence(fit)]
            st.write(markdown_text(" ".join([*sentences, advice.TUNING_WARNING])))


def _is_as_good(fit: Fit, config: RunConfig, sizes: list[int], best: Prediction) -> bool:
    try:
        return advice.predict(fit, config, sizes).outcome.score + advice.LEAST_GAIN >= best.outcome.score
    except OutsideFit:
        return False


def _apply(prediction: Prediction) -> None:
    option, state = prediction.option, st.session_state
    config, width = option.config, option.shape.width
    for name in _ASKED:
        if (value := getattr(config, name)) is not None or name == "layers":
            state[f"plan_{name}"] = value
    state["plan_local_epochs"] = float(f"{option.epochs / config.rounds:.3g}")
    asked = RunConfig(**config.model_dump(include=set(_ASKED)))
    usual, wanted = (learning_settings(each, width=width) for each in (asked, config))
    held = {name: value for name, value in wanted.items() if value != usual[name]}
    state["applied_advice"] = (_premises(), held | {"local_steps": config.local_steps})


def _premises() -> list[Any]:
    return [st.session_state.get(key) for key in _PREMISES]
