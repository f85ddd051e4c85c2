"""Charts. Each takes rows whose keys are the titles of its axes and its legend."""

from typing import Any

import altair as alt
import streamlit as st

Rows = list[dict[str, Any]]

_HEIGHT = 290
_LEGEND = alt.Legend(orient="bottom", columns=4, labelLimit=280, symbolLimit=24)


def lines(rows: Rows, x: str, y: str, series: str, *, from_zero: bool = True, log_x: bool = False) -> None:
    values = sorted({row[x] for row in rows})
    axis = alt.Axis(format="d", values=values) if len(values) <= 12 else alt.Axis(format="d")
    _show(
        _base(rows)
        .mark_line(point=len(values) <= 30)
        .encode(
            alt.X(f"{x}:Q", axis=axis, scale=alt.Scale(type="log" if log_x else "linear", nice=False, zero=False)),
            alt.Y(f"{y}:Q", scale=alt.Scale(zero=from_zero)),
            alt.Color(f"{series}:N", legend=_LEGEND, sort=None),
            tooltip=[f"{series}:N", f"{x}:Q", alt.Tooltip(f"{y}:Q", format=".4~g")],
        )
    )


def spending(rows: Rows) -> None:
    """Each client's epsilon in front of its budget. Rows have Client, Part and Epsilon."""
    parts = alt.Scale(domain=["Spent", "Budget"], range=["#2563a8", "#cfd8e3"])
    _show(
        _base(sorted(rows, key=lambda row: row["Part"]))
        .mark_bar()
        .encode(
            alt.X("Client:O", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
            alt.Y("Epsilon:Q", stack=None),
            alt.Color("Part:N", scale=parts, legend=_LEGEND, title=None),
            tooltip=["Client:O", "Part:N", "Epsilon:Q"],
        )
    )


def trade_off(rows: Rows, y: str, baseline: float | None) -> None:
    """A point for each private run, a bar over the range of repeats, and a dashed line for no privacy."""
    x = alt.X("Epsilon:Q", scale=alt.Scale(type="log", padding=30), title="Epsilon spent (logarithmic scale)")
    height = alt.Y(f"{y}:Q", scale=alt.Scale(zero=False, padding=20), title=y)
    colour = alt.Color("Settings:N", legend=alt.Legend(orient="bottom", columns=1, labelLimit=520))
    layers = [
        _base(rows)
        .mark_circle(size=90, opacity=0.9)
        .encode(x, height, colour, tooltip=["Run:N", "Epsilon:Q", f"{y}:Q"]),
        _base(rows).mark_rule().encode(x, alt.Y(f"min({y}):Q", title=y), alt.Y2(f"max({y}):Q"), colour),
    ]
    if baseline is not None:
        line = _base([{y: baseline, "Settings": "no privacy (mean)"}]).mark_rule(strokeDash=[6, 4], strokeWidth=2)
        layers.append(line.encode(height, colour))
    _show(alt.layer(*layers))


def _base(rows: Rows) -> Any:
    return alt.Chart(alt.InlineData(values=rows))


def _show(chart: Any) -> None:
    st.altair_chart(chart.properties(height=_HEIGHT), width="stretch")


def metric_title(name: str) -> str:
    """Scores are shown as percentages, as GLUE does."""
    return f"{name.replace('_', ' ').capitalize()} (%)"
