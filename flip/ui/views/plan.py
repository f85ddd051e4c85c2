"""Plan: choose a budget, see what it means, launch."""

import time
from pathlib import Path

import streamlit as st

from flip import formatting
from flip.accounting import advantage
from flip.accounting.risk import detection_rate
from flip.config import RunConfig
from flip.data.loading import load_task, with_absolute_paths
from flip.data.partitions import shards_of
from flip.data.task import Task
from flip.federation.launcher import Launch
from flip.federation.resolve import ResolvedRun, resolve
from flip.formatting.document import markdown_text
from flip.planner import choices
from flip.planner.fit import Fit
from flip.planner.forecast import forecast
from flip.report import report_text
from flip.runs.index import known_runs, new_run_name
from flip.runs.summary import ClientSummary
from flip.runs.totals import Survey
from flip.ui import charts, deployment, plan_advice, plan_form
from flip.ui.parts import explaining, runs_directory

_DATA_SETTINGS = {
    *("task", "glue_dir", "data", "eval_data"),
    *("text_column", "pair_column", "label_column", "client_column", "labels"),
}
_MOST_CLIENTS_CHARTED = 8
_REPEAT_SECONDS = 15


def show(answers: plan_form.Answers) -> None:
    config = with_absolute_paths(RunConfig(**plan_advice.with_applied(answers.settings)))
    files = (*config.data_files, config.eval_data)
    changed = [path.stat().st_mtime_ns for path in files if path and path.exists()]
    task = cached_task(config.model_dump_json(include=_DATA_SETTINGS), changed)
    sizes = [len(shard) for shard in shards_of(config, task)]
    if answers.detection:
        config = config.replace(epsilon=choices.epsilon_within(answers.detection, config, sizes))
    planned, fit = resolve(config, task), plan_advice.chosen_fit(config)

    for notice in task.notices:
        st.info(markdown_text(notice))
    show_guarantee(planned, answers.rows_a_person, fit)
    recommendation = st.container()  # filled once the run can be launched, as the search takes seconds
    show_clients(planned)
    with explaining():
        show_launch(config, planned)
    deployment.offer(config, planned, folder_for)
    if fit:
        with recommendation, explaining():
            plan_advice.show_recommendation(fit, planned.config, sizes)
    if not config.no_privacy:
        show_spending(planned)
        smallest = min(planned.summary.clients, key=lambda client: client.examples)
        show_accountants(planned.config, smallest)
        if config.noise == "independent":  # one step's correlated noise is larger by design
            show_batch_sizes(planned.config, smallest)


@st.cache_resource(max_entries=2, show_spinner="Reading the data")
def cached_task(settings: str, changed: list[int]) -> Task:
    return load_task(RunConfig.model_validate_json(settings))


def show_guarantee(planned: ResolvedRun, rows_a_person: int, fit: Fit | None) -> None:
    summary = planned.summary
    st.subheader("What this means")
    if summary.epsilon is None or summary.delta is None:
        st.error("No privacy: this run protects nothing. Use it as a baseline, on data that may be public.")
        return
    sizes = [client.examples for client in summary.clients]
    detection = choices.worst_detection(planned.config, sizes)
    with st.container(horizontal=True):
        st.metric("Epsilon, worst client", formatting.rounded_up(summary.epsilon))
        st.metric("Protection", formatting.strength(summary.epsilon, summary.delta, max(sizes)).capitalize())
        st.metric("Detection, at most", formatting.percent_up(detection))
        predicted = plan_advice.show_prediction(fit, planned.config, sizes) if fit else None
    guarantee = formatting.guarantee(summary.epsilon, summary.delta, summary.adjacency)
    st.write(f"{report_text.risk_sentence(detection)} The guarantee is {guarantee}.")
    if predicted:
        st.caption(predicted)
    if rows_a_person > 1:
        bound = report_text.group_bound(summary.epsilon, summary.delta, rows_a_person)
        st.warning(f"For a person with {rows_a_person} rows this weakens to {bound}.")
    if correlation := summary.correlation:
        (st.info if correlation.helps else st.warning)(correlation.sentence())
    for warning in summary.warnings:
        st.warning(markdown_text(warning))


def show_clients(planned: ResolvedRun) -> None:
    summary = planned.summary
    rows = [
        {"Client": str(each.client), "Examples": f"{each.examples:,}", "Steps": f"{each.steps:,}"}
        | (
            {"Noise multiplier": f"{each.noise_multiplier:g}", "Epsilon": formatting.rounded_up(each.epsilon)}
            if each.epsilon is not None
            else {}
        )
        for each in summary.clients
    ]
    st.dataframe(rows, hide_index=True)
    smallest = min(summary.clients, key=lambda client: client.examples)
    if summary.epsilon is not None and 2 * summary.batch_size > smallest.examples:
        st.warning(
            f"Client {smallest.client} is small for this batch size: each step takes over half of its "
            f"{smallest.examples:,} examples, so sampling hides little and it takes few steps."
        )


def show_launch(config: RunConfig, planned: ResolvedRun) -> None:
    cost = forecast(planned.config, planned.task, planned.summary)
    left, middle, right = st.columns(3)
    left.metric("Time, roughly", formatting.duration(cost.seconds), help="On this machine's processor, with no GPU.")
    middle.metric("Peak memory, roughly", formatting.size(cost.peak_bytes))
    right.metric(
        "Sent each round", formatting.size(cost.bytes_a_round), help="Weights to the clients, and updates back."
    )

    if spent := Survey.of(known_runs(runs_directory())).spending_on(config.data_name).sentences():
        st.warning(f"Each run spends again. On this data so far: {' '.join(spent)}")
    with st.container(horizontal=True):
        launch = st.button("Launch", type="primary")
        st.download_button("Download the settings (TOML)", config.to_toml(), "flip.toml", on_click="ignore")
    st.caption("Nothing is trained or spent until you launch. The same run from a terminal:")
    st.code(config.to_command(), language=None, wrap_lines=True)
    if launch:
        folder = folder_for(config)
        Launch(folder).start(config)
        st.session_state["chosen_run"] = str(folder)
        st.switch_page("views/run.py")


def folder_for(config: RunConfig) -> Path:
    """A repeated click finds the same folder, and only the first launch of a folder starts anything."""
    clicks: dict[str, tuple[float, Path]] = st.session_state.setdefault("launches", {})
    settings, now = config.to_toml(), time.monotonic()
    if settings in clicks and now - clicks[settings][0] > _REPEAT_SECONDS:
        clicks.pop(settings, None)
    return clicks.setdefault(settings, (now, runs_directory().resolve() / new_run_name(config)))[1]


def show_spending(planned: ResolvedRun) -> None:
    st.subheader("Epsilon by round")
    clients = planned.summary.clients
    rows = [
        {"Round": round, "Epsilon spent": epsilon, "Client": each.client}
        for each in clients[:_MOST_CLIENTS_CHARTED]
        for round, epsilon in choices.epsilon_by_round(planned.config, each.client, each.examples).items()
    ]
    charts.lines(rows, "Round", "Epsilon spent", "Client")
    st.caption(
        "Clients of one size and budget lie on the same line."
        + (" These are the first eight." * (len(clients) > _MOST_CLIENTS_CHARTED))
    )


def show_accountants(config: RunConfig, client: ClientSummary) -> None:
    """Drawn piece by piece, so that a new answer need not wait for the last of these calibrations."""
    st.subheader("The accountants side by side")
    st.caption(
        f"For the smallest client, number {client.client}, at the same epsilon. Less noise gives a better model."
    )
    table, rows = st.empty(), []
    for accountant, plan in choices.by_accountant(config, client.client, client.examples):
        rows.append(
            {
                "Accountant": accountant.upper(),
                "Sampler": plan.mechanism.sampler if plan else "",
                "Noise multiplier": f"{plan.noise_multiplier:g}" if plan else "cannot prove it",
                "Detection": formatting.percent_up(detection_rate(plan)) if plan else "",
                "Advantage": formatting.percent_up(advantage(plan)) if plan else "",
            }
        )
        table.dataframe(rows, hide_index=True)
    st.caption("Advantage is the most by which an attacker's detections can exceed its false alarms, at any threshold.")


def show_batch_sizes(config: RunConfig, client: ClientSummary) -> None:
    st.subheader("Noise and batch size")
    chart, points = st.empty(), []
    noise = "Noise (% of clip norm)"
    for plan in choices.by_batch_size(config, client.client, client.examples):
        share = 100 * plan.noise_multiplier / plan.batch_size
        points.append({"Batch size (examples)": plan.batch_size, noise: share, "Accountant": config.accountant.upper()})
        with chart:
            charts.lines(points, "Batch size (examples)", noise, "Accountant", log_x=True)
    st.caption(
        "The noise on one step's mean gradient. A larger batch spreads it over more examples, "
        "but leaves fewer steps to learn in."
    )


form, meaning = st.columns([2, 3], gap="large")
with form:
    answers = plan_form.ask()
    plan_advice.ask_for_fit()
with meaning, explaining():
    if st.session_state["plan_task"] == plan_form.OWN_FILE and "data" not in answers.settings:
        st.info("Give the path of a file of texts and labels: CSV, TSV, JSON, Parquet or Excel.")
    else:
        show(answers)
