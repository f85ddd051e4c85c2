"""Keeps Streamlit from contacting other hosts where it has no setting for that."""

from streamlit import net_util


def forbid_address_lookups() -> None:
    """It looks up this machine's network and public addresses whenever a WebSocket comes from an unlisted origin."""
    net_util.get_internal_ip = net_util.get_external_ip = lambda: None
