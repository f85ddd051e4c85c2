"""Keeps Streamlit from contacting other hosts where it has no setting for that."""

from streamlit import net_util


def forbid_address_lookups() -> None:
    """It looks up this machine's network and public addresses whenever a WebSocket comes from an unlisted origin."""
    for lookup in ("get_internal_ip", "get_external_ip"):
        setattr(net_util, lookup, lambda: None)
