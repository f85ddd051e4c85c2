"""The panel's entry point."""

import streamlit as st

from flip.ui.isolation import forbid_address_lookups

forbid_address_lookups()
st.set_page_config(page_title="flip", layout="wide")
st.html("<style>.stMainBlockContainer { padding-top: 4.5rem } h3 { font-size: 1.35rem !important }</style>")

# Streamlit forgets a widget's value on a page that does not show it, unless it is assigned again.
for key in [key for key in st.session_state if str(key).startswith("plan_")]:
    st.session_state[key] = st.session_state[key]

pages = [
    st.Page("views/plan.py", title="Plan", default=True),
    st.Page("views/run.py", title="Run"),
    st.Page("views/compare.py", title="Compare"),
    st.Page("views/report.py", title="Report"),
]
st.navigation(pages, position="top").run()
