"""Compare: runs side by side, and what they add up to."""

from collections import defaultdict
from statistics import fmean

import streamlit as st

from flip.formatting.document import markdown_text
from flip.report import comparison
from flip.runs.folder import Run
from flip.runs.index import known_runs
from flip.runs.totals import Survey
from flip.ui import charts
from flip.ui.parts import invite_a_first_run, names_of, runs_directory


def show(runs: list[Run], names: list[str]) -> None:
    for reason in comparison.incomparable(runs):
        st.warning(reason)
    if metrics := list(dict.fromkeys(name for run in runs for name in run.summary.metrics)):
        metric = st.selectbox("Metric", metrics) if len(metrics) > 1 else metrics[0]
        left, right = st.columns(2, gap="large")
        with left:
            show_curves(runs, names, metric)
        with right:
            show_trade_off(runs, names, metric)
    else:
        st.info("None of these runs has finished a round yet.")

    st.subheader("Settings that differ")
    if differences := comparison.differences(runs):
        columns = {
            name.replace("_", " "): ["" if each is None else str(each) for each in values]
            for name, values in differences.items()
        }
        st.dataframe({"Run": names, **columns}, hide_index=True)
    else:
        st.caption("None.")


def show_curves(runs: list[Run], names: list[str], metric: str) -> None:
    st.subheader("Round by round")
    title = charts.metric_title(metric)
    rows = [
        {"Round": record.round, title: 100 * record.metrics[metric], "Run": name}
        for run, name in zip(runs, names, strict=True)
        for record in run.rounds
        if metric in record.metrics
    ]
    charts.lines(rows, "Round", title, "Run", from_zero=False, height=charts.TALL)


def show_trade_off(runs: list[Run], names: list[str], metric: str) -> None:
    st.subheader("What privacy costs")
    title = charts.metric_title(metric)
    scored = [
        (run, name)
        for run, name in zip(runs, names, strict=True)
        if run.summary.status == "completed" and metric in run.summary.metrics
    ]
    baselines = defaultdict(list)
    for run, _ in scored:
        if run.summary.epsilon is None:
            baselines[f"no privacy: {run.summary.task}, {run.summary.model}"].append(100 * run.summary.metrics[metric])
    private = [(run, name) for run, name in scored if run.summary.epsilon]
    if not private:
        st.caption("This needs a completed private run.")
        return
    rows = [
        {"Epsilon": run.summary.epsilon, title: 100 * run.summary.metrics[metric], "Run": name, "Settings": variant}
        for (run, name), variant in zip(private, comparison.variant_names([run for run, _ in private]), strict=True)
    ]
    charts.trade_off(rows, title, {name: fmean(scores) for name, scores in baselines.items()})
    st.caption(
        "Completed runs only. A bar spans the repeats of one setting; a dashed line is a baseline's mean."
        + ("" if baselines else " Add a run with no privacy to see the baseline.")
    )


def show_totals(chosen: list[Run], survey: Survey) -> None:
    st.subheader("What the runs add up to")
    st.caption("Every run on the same data spends again. These sums count all known runs, chosen above or not.")
    for data, title in {run.config.data_name: run.summary.task for run in chosen}.items():
        sentences = survey.spending_on(data).sentences() or ["Nothing is spent yet."]
        st.write(f"**{markdown_text(title)}**: {' '.join(sentences)}")


folders = known_runs(runs_directory())
survey = Survey.of(folders)
labels = names_of([folder.path for folder in folders])
by_name = {labels[run.path]: run for run in survey.runs}
if unreadable := [labels[folder.path] for folder in survey.unreadable]:
    st.warning(
        f"Damaged or still starting, so left out of the charts and the sums: {markdown_text(', '.join(unreadable))}"
    )
if not folders:
    invite_a_first_run()
elif picked := st.multiselect("Runs", list(by_name), default=list(by_name)[:4]):
    show([by_name[name] for name in picked], picked)
    show_totals([by_name[name] for name in picked], survey)
