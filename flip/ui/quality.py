"""How good a run's model is."""

import streamlit as st

from flip.formatting.document import markdown_text
from flip.runs.quality import Interval
from flip.runs.summary import Summary
from flip.ui.charts import metric_title


def score(value: float, interval: Interval | None = None) -> str:
    return f"{value:.3f}" + (" ({:.3f} to {:.3f})".format(*interval) if interval else "")


def show_verdict(summary: Summary) -> None:
    if quality := summary.quality:
        say = {"useful": st.success, "unknown": st.warning, "no better than guessing": st.error}[quality.verdict]
        noise = " The clients scored held-out rows with noise, and the range is a 95% interval." * quality.noisy
        say(markdown_text(quality.sentence(summary.metrics) + noise))
    for earlier in summary.inherited:
        st.warning(markdown_text(earlier.sentence()))


def show_clients(summary: Summary) -> None:
    quality, rows = summary.quality, []
    for client in summary.clients:
        row = {"Client": client.name or str(client.client), f"{summary.unit.capitalize()}s": f"{client.size:,}"}
        if quality and (own := quality.clients.get(client.client)):
            main = quality.metric
            row[f"{metric_title(main)} on its own rows"] = score(own.metrics[main], own.intervals.get(main))
        rows.append(row | {"Ran on": ", ".join(filter(None, (client.backend, client.precision)))})
    st.dataframe(rows, hide_index=True)


def show_classes(summary: Summary) -> None:
    if not ((quality := summary.quality) and quality.recall):
        return
    st.subheader("The classes, worst first", anchor=False)
    if names := quality.worst_first():
        share = st.column_config.NumberColumn(format="%.2f")
        rows = [{"Class": name, "Recall": quality.recall[name], "Precision": quality.precision[name]} for name in names]
        st.dataframe(rows, hide_index=True, column_config={"Recall": share, "Precision": share})
        st.caption(
            "Recall is the share of a class's texts that the model finds. Precision is how often it is right when it "
            "names the class." + " Both come from noised counts." * quality.noisy
        )
    if quality.unclear:
        st.info(markdown_text(quality.about_unclear()))
