"""Charts. Each takes rows whose keys are the titles of its axes and its legend."""

from typing import Any

import altair as alt
import streamlit as st

Rows = list[dict[str, Any]]

_HEIGHT = 300
TALL = 420  # leaves room for a legend of long names
_LEGEND = alt.Legend(orient="top", titleOrient="left", labelLimit=280, symbolLimit=24)
_LONG_LEGEND = alt.Legend(orient="bottom", columns=1, labelLimit=480, symbolLimit=8)


def lines(
    rows: Rows, x: str, y: str, series: str, *, from_zero: bool = True, log_x: bool = False, height: int = _HEIGHT
) -> None:
    legend = _LONG_LEGEND if max(len(str(row[series])) for row in rows) > 20 else _LEGEND
    values = sorted({row[x] for row in rows})
    axis = alt.Axis(format="d", values=values) if len(values) <= 12 else alt.Axis(format="d")
    _show(
        _base(rows)
        .mark_line(point=len(values) <= 30)
        .encode(
            alt.X(f"{x}:Q", axis=axis, scale=alt.Scale(type="log" if log_x else "linear", nice=False, zero=False)),
            alt.Y(f"{y}:Q", scale=alt.Scale(zero=True) if from_zero else _around([row[y] for row in rows])),
            alt.Color(f"{series}:N", legend=legend, sort=None),
            tooltip=[f"{series}:N", f"{x}:Q", f"{y}:Q"],
        ),
        height,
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


def trade_off(rows: Rows, y: str, baselines: dict[str, float]) -> None:
    """A point for each private run, a bar over the range of repeats, and a dashed line for no privacy."""
    x = alt.X(
        "Epsilon:Q", scale=alt.Scale(type="log", padding=40, nice=False), title="Epsilon spent (logarithmic scale)"
    )
    score = alt.Y(f"{y}:Q", scale=_around([row[y] for row in rows] + list(baselines.values())), title=y)
    colour = alt.Color("Settings:N", legend=_LONG_LEGEND)
    layers = [
        _base(rows)
        .mark_circle(size=90, opacity=0.9)
        .encode(x, score, colour, tooltip=["Run:N", "Epsilon:Q", f"{y}:Q"]),
        _base(rows).mark_rule().encode(x, alt.Y(f"min({y}):Q", title=y), alt.Y2(f"max({y}):Q"), colour),
    ]
    if baselines:
        levels = _base([{y: level, "Settings": name} for name, level in baselines.items()])
        layers.append(levels.mark_rule(strokeDash=[6, 4], strokeWidth=2).encode(score, colour))
    _show(alt.layer(*layers), TALL)


def _around(scores: list[float]) -> alt.Scale:
    """In whole fives, so that one point or a flat line still gets a readable axis."""
    return alt.Scale(
        domain=[5 * (min(scores) // 5), min(100, 5 * (max(scores) // 5 + 1))] if min(scores) < 100 else [95, 100]
    )


def _base(rows: Rows) -> Any:
    return alt.Chart(alt.InlineData(values=rows))


def _show(chart: Any, height: int = _HEIGHT) -> None:
    st.altair_chart(chart.properties(height=height), width="stretch")


def metric_title(name: str) -> str:
    """Scores are shown as percentages, as GLUE does."""
    return f"{name.replace('_', ' ').capitalize()} (%)"
