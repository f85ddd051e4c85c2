"""A deployment in the panel: its sites, their budgets, and launching on them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import streamlit as st

from flip.config import RunConfig
from flip.federation.launcher import Launch
from flip.federation.resolve import ResolvedRun
from flip.formatting.document import markdown_text
from flip.ui.parts import explaining

if TYPE_CHECKING:
    from flip.federation.roster import SiteStatus

# Of a simulation alone. `data` is a private file here, and flip submit would evaluate on it with no noise.
_NOT_FOR_SITES = {"data", "clients", "partition", "dirichlet_alpha", "max_examples", "client_column", "engine"}


def offer(config: RunConfig, planned: ResolvedRun, folder_for: Callable[[RunConfig], Path]) -> None:
    """The planned run once more, on the sites of a deployment whose server is this machine."""
    usual = os.environ.get("FLIP_DEPLOYMENT", "")
    with st.expander("Run on a deployment's sites", expanded=bool(usual)), explaining():
        given = st.text_input("The server's folder", usual, key="deployment", placeholder="fed/server").strip()
        if not given:
            st.caption("flip deploy init makes it, and flip server must be running on this machine.")
            return
        server = Path(given).expanduser().absolute()
        sites = show_sites(
            server, ask=st.button("Ask the sites", help="For their sizes and budgets. It spends nothing.")
        )
        config = for_sites(config, planned, server, len(sites))
        obstacles = [text for client, site in enumerate(sites, start=1) if (text := _obstacle(config, client, site))]
        for obstacle in obstacles:
            st.warning(markdown_text(obstacle))
        st.caption("Each site trains on its own rows and sets its own noise, so the sizes above do not apply.")
        st.code(config.to_command(), language=None, wrap_lines=True)
        if st.button("Launch on these sites", disabled=not (sites and all(site.connected for site in sites))):
            Launch(folder := folder_for(config)).start(config)
            st.session_state["chosen_run"] = str(folder)
            st.switch_page("views/run.py")


def show_sites(server: Path, *, ask: bool = False) -> list["SiteStatus"]:
    # Flower's runtime takes a second to import, which a panel with no deployment should not wait for.
    from flip.deployment.folders import ServerFolder
    from flip.federation.roster import site_statuses

    sites = site_statuses(ServerFolder.at(server), ask=ask)
    st.dataframe([site.row() for site in sites], hide_index=True)
    return sites


def for_sites(config: RunConfig, planned: ResolvedRun, server: Path, sites: int) -> RunConfig:
    settings = config.model_dump(exclude_unset=True, exclude=_NOT_FOR_SITES)
    if config.data:
        settings |= {"labels": planned.task.label_names}
    return RunConfig(**settings, deployment=server, clients=max(1, sites))


def _obstacle(config: RunConfig, client: int, site: "SiteStatus") -> str | None:
    if site.connected is False:
        return f"Site {site.name} is not connected. flip submit can go on without it, with --sites or --quorum."
    if site.last_status and (config.batch_size or 0) > site.last_status.said.examples:
        return f"Site {site.name} has only {site.last_status.said.examples:,} examples: lower the batch size."
    if site.last_status is None or config.no_privacy:
        return None
    said, wanted = site.last_status.said, config.budget(client)
    if wanted.epsilon > said.epsilon_left or wanted.delta > said.delta_left:
        left = f"epsilon {said.epsilon_left:g} and delta {said.delta_left:g}"
        return f"Site {site.name} would refuse: its budget has {left} left."
    if config.adjacency != said.adjacency:
        return f"Site {site.name} would refuse: it keeps its account under adjacency {said.adjacency}."
    return None
