"""Report: what an auditor needs, to read or to download."""

import streamlit as st

from flip.analysis import prose
from flip.analysis.document import markdown_text, to_html_fragment
from flip.analysis.report import Report, build_report
from flip.analysis.totals import Survey
from flip.analysis.verify import mismatches
from flip.run_index import known_runs
from flip.runs import RunFolder
from flip.ui.parts import choose_run, explaining, runs_directory

_DOWNLOADS: dict[prose.Format, str] = {"html": "HTML", "md": "Markdown", "json": "JSON"}


def show(report: Report) -> None:
    with st.container(horizontal=True):
        for format, name in _DOWNLOADS.items():
            text = prose.render(report, format)
            st.download_button(f"Download as {name}", text, f"privacy-report-{report.name}.{format}", on_click="ignore")
    if report.epsilon is not None:
        if found := mismatches(report):
            st.error(f"This run's record does not verify, so do not rely on it: {markdown_text('; '.join(found))}")
        else:
            st.success("This run's epsilons and risk figures were recomputed from the recorded plans, and agree.")
    st.html(to_html_fragment(prose.sections(report)))


folders = known_runs(runs_directory())
if path := choose_run([folder.path for folder in folders]):
    with explaining():
        show(build_report(RunFolder(path).read(), Survey.of(folders)))
