"""What several pages show. Text from settings and files goes through `markdown_text` or into plain cells."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import streamlit as st

from flip.errors import InputError, RunError
from flip.formatting.document import markdown_text


def runs_directory() -> Path:
    return Path(os.environ.get("FLIP_RUNS_DIR", "runs")).absolute()


@contextmanager
def explaining() -> Iterator[None]:
    """Shows a refusal, or a damaged folder, in place of the rest of the block."""
    try:
        yield
    except (InputError, RunError, OSError) as error:
        st.error("  \n".join(map(markdown_text, str(error).splitlines())))


def names_of(paths: list[Path]) -> dict[Path, str]:
    """The folder's name, or its whole path where two share one."""
    counts = Counter(path.name for path in paths)
    return {path: path.name if counts[path.name] == 1 else str(path) for path in paths}


def choose_run(paths: list[Path]) -> Path | None:
    """The choice is in the address too, so that it survives a reload."""
    if not paths:
        invite_a_first_run()
        return None
    names = {str(path): name for path, name in names_of(paths).items()}
    wanted = st.session_state.get("chosen_run") or st.query_params.get("run")
    if st.session_state.get("run_picker") != wanted or wanted not in names:
        st.session_state["run_picker"] = wanted if wanted in names else str(paths[0])

    def remember() -> None:
        st.session_state["chosen_run"] = st.session_state["run_picker"]

    chosen = st.selectbox("Run", list(names), format_func=names.__getitem__, key="run_picker", on_change=remember)
    st.session_state["chosen_run"] = st.query_params["run"] = chosen
    return Path(chosen)


def invite_a_first_run() -> None:
    st.info("There are no runs yet. Launch one from the Plan page, or with `flip simulate` in a terminal.")
    st.page_link("views/plan.py", label="Plan a run", icon=":material/arrow_forward:")
