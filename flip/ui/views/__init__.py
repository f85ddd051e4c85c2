"""The panel's pages. Streamlit runs each as a script."""
