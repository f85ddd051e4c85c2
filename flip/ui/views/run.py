"""Run: follow a run, stop it, resume it."""

from pathlib import Path

import streamlit as st

from flip import formatting
from flip.federation.launcher import Launch, unborn_runs
from flip.formatting.document import markdown_text
from flip.runs.control import RunControl
from flip.runs.folder import Run, RunFolder
from flip.runs.index import known_runs
from flip.ui import charts, deployment
from flip.ui.parts import choose_run, explaining, runs_directory

_MOST_SKIPS_SHOWN = 5


def all_runs() -> list[Path]:
    return list(dict.fromkeys([*unborn_runs(), *(folder.path for folder in known_runs(runs_directory()))]))


@st.fragment(run_every=1.5)
def follow(path: Path | None, listed: list[Path]) -> None:
    if set(all_runs()) != set(listed):
        st.rerun()
    if path is None:
        return
    folder, launch = RunFolder(path), Launch(path)
    with explaining():
        alive = launch.is_alive() or folder.is_busy()
        if folder.has_status():
            show(folder.read(), launch, alive=alive)
        elif alive:
            st.info("Starting: reading the data, loading the model and waiting for any sites.")
        elif not folder.holds_a_run():
            st.error(f"This run could not start, and spent nothing: {markdown_text(launch.failure())}")
            st.button("Remove from the list", on_click=launch.forget)
        else:
            rounds = len(folder.read_rounds())
            lost = f"This run has lost its status file after round {rounds}. Resuming rebuilds it, at no new cost."
            st.info(lost if rounds else "This run was cut short before it finished a round.")
            st.button("Resume", type="primary", on_click=launch.resume)


def show(run: Run, launch: Launch, *, alive: bool) -> None:
    summary = run.summary
    status = "resuming" if alive and summary.status in ("stopped", "failed") else summary.status
    st.caption(
        markdown_text(f"{summary.task}, {summary.model}, batches of {summary.batch_size}")
        + (f", {summary.accountant.upper()} accountant" if summary.accountant else "")
    )
    columns = st.columns(4)
    columns[0].metric("Status", status.capitalize())
    columns[1].metric("Rounds finished", f"{summary.rounds} of {summary.planned_rounds}")
    name, score = next(iter(summary.metrics.items()), ("accuracy", None))
    columns[2].metric(markdown_text(charts.metric_title(name)), "not yet" if score is None else f"{100 * score:.1f}")
    if summary.epsilon is None:
        columns[3].metric("Epsilon spent", "No privacy")
    else:
        columns[3].metric(f"Epsilon spent ({summary.adjacency})", formatting.rounded_up(summary.epsilon))

    if summary.status == "completed":
        st.success(f"The model is in {markdown_text(run.path / 'model')}")
        st.page_link("views/report.py", label="Read the privacy report", icon=":material/arrow_forward:")
    elif alive:
        show_progress(run, launch)
    else:
        show_halt(run, launch)
    for skip in summary.skipped[-_MOST_SKIPS_SHOWN:]:
        st.warning(markdown_text(skip.sentence()))
    show_charts(run)
    if run.config.deployment and run.config.deployment.exists():  # the run may have been shared
        st.subheader("Sites")
        deployment.show_sites(run.config.deployment)


def show_progress(run: Run, launch: Launch) -> None:
    control = RunControl(run.run_id)
    if progress := control.progress():
        left = formatting.duration(progress.seconds_left)
        text = f"{progress.steps_done:,} of {progress.steps:,} steps, about {left} left"
        st.progress(progress.steps_done / progress.steps, text)
    # A process that is still loading would not see the request.
    if st.button(
        "Stop",
        disabled=control.stop_requested() or run.summary.status != "running",
        help="It can be resumed later, within the same budget.",
    ):
        launch.stop()
    st.caption("Stopping after this step." if control.stop_requested() else "The run goes on if you close this page.")


def show_halt(run: Run, launch: Launch) -> None:
    summary = run.summary
    paused = summary.status == "paused"
    if cause := summary.error or (None if paused else launch.failure()):
        st.error(f"The run did not finish: {markdown_text(cause)}")
        if launch.log.exists():
            st.caption(f"The clients' own log, which may hold private details: {markdown_text(launch.log)}")
    else:
        st.info(f"The run is {summary.status}. Going on stays within the budget that it began with.")
    with st.container(horizontal=True):
        if not summary.diverged and st.button("Continue" if paused else "Resume", type="primary"):
            launch.resume()
            st.rerun()
        if paused and st.button("Stop"):
            launch.stop()
            st.rerun()


def show_charts(run: Run) -> None:
    left, right = st.columns(2, gap="large")
    with left:
        st.subheader("Score after each round")
        rows = [
            {"Round": record.round, "Score (%)": 100 * value, "Metric": name}
            for record in run.rounds
            for name, value in record.metrics.items()
        ]
        if rows:
            charts.lines(rows, "Round", "Score (%)", "Metric", from_zero=False)
        else:
            st.caption("The first score comes when the first round ends.")
    if run.summary.epsilon is not None:
        with right:
            st.subheader("Epsilon against each budget")
            charts.spending(
                [
                    {"Client": client.name or client.client, "Part": part, "Epsilon": epsilon}
                    for client in run.summary.clients
                    for part, epsilon in [
                        ("Spent", client.epsilon),
                        ("Budget", run.config.budget(client.client).epsilon),
                    ]
                ]
            )


paths = all_runs()
follow(choose_run(paths), paths)
