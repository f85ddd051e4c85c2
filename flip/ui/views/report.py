"""Report: what an auditor needs, to read or to download."""

import json
import subprocess
import sys
from pathlib import Path

import streamlit as st

from flip.audit import record
from flip.errors import RunError
from flip.formatting.document import markdown_text, to_html_fragment
from flip.report import report_text
from flip.report.facts import Report, build_report
from flip.report.verify import mismatches
from flip.runs.folder import RunFolder
from flip.runs.index import known_runs
from flip.runs.totals import Survey
from flip.ui.parts import choose_run, explaining, runs_directory

_DOWNLOADS: dict[report_text.Format, str] = {"html": "HTML", "md": "Markdown", "json": "JSON"}


def show(report: Report, path: Path) -> None:
    with st.container(horizontal=True):
        for format, name in _DOWNLOADS.items():
            text = report_text.render(report, format)
            st.download_button(f"Download as {name}", text, f"privacy-report-{report.name}.{format}", on_click="ignore")
    if report.epsilon is not None:
        if found := mismatches(report):
            st.error(f"This run's record does not verify, so do not rely on it: {markdown_text('; '.join(found))}")
        else:
            st.success("This run's epsilons and risk figures were recomputed from the recorded plans, and agree.")
        with explaining():
            show_audit(report, path)
    st.html(to_html_fragment(report_text.sections(report)))


def show_audit(report: Report, path: Path) -> None:
    if audit := record.decisive(report.audits):
        say = {"violation": st.error, "inconclusive": st.warning, "no violation found": st.info}[audit.verdict]
        say(f"Audit: {markdown_text(record.conclusion(audit))}")
    about = "Attacks this run's settings with synthetic canaries. It trains on no real example and spends no budget."
    if st.button("Audit again" if audit else "Audit this run's settings", help=about):
        with st.spinner("Training on canaries", show_time=True):
            run_audit(path)
        st.rerun()


def run_audit(path: Path) -> None:
    """In a process of its own, which adds its result to the run's folder."""
    command = [sys.executable, "-P", "-m", "flip", "audit", str(path), "--json"]
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    result = json.loads(printed) if printed else {"error": "the audit ended without a word: try flip audit"}
    if "error" in result:
        raise RunError(result["error"])


folders = known_runs(runs_directory())
if path := choose_run([folder.path for folder in folders]):
    with explaining():
        show(build_report(RunFolder(path).read(), Survey.of(folders)), path)
