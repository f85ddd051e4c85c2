"""Options that several commands take. A run option that is left out is None, and RunConfig decides."""

from functools import partial
from typing import Annotated

import typer

data = partial(typer.Option, rich_help_panel="Data", show_default=False)
model = partial(typer.Option, rich_help_panel="Model", show_default=False)
federation = partial(typer.Option, rich_help_panel="Federation", show_default=False)
privacy = partial(typer.Option, rich_help_panel="Privacy", show_default=False)
training = partial(typer.Option, rich_help_panel="Training", show_default=False)
running = partial(typer.Option, rich_help_panel="Running", show_default=False)

TextColumn = Annotated[str | None, data(help="The file's column of text: its name, or its number from 1.")]
PairColumn = Annotated[str | None, data(help="The second text, for pairs.")]
LabelColumn = Annotated[str | None, data(help="The column of labels.")]
Labels = Annotated[str | None, data(help="The classes, with commas. Default: those in the file.")]
Delta = Annotated[float | None, privacy(help="The guarantee's delta. Default 1e-6.")]
Accountant = Annotated[str | None, privacy(help="pld (default, tightest), rdp or fsrdp.")]
Sampler = Annotated[
    str | None, privacy(help="poisson or fixed; with correlated noise, cyclic or epochs. Default: the one that suits.")
]
Adjacency = Annotated[str | None, privacy(help="add-remove (default), replace-one, or zero-out for sampler epochs.")]
ClipNorm = Annotated[float | None, privacy(help="Bound on each example's gradient norm. Default 1.")]
Clipping = Annotated[str | None, privacy(help="global (default): one norm over all trained tensors; or per-layer.")]
Noise = Annotated[
    str | None, privacy(help="independent (default), or correlated over steps: bsr, or bisr, which needs no buffers.")
]
Bands = Annotated[int | None, privacy(help="Steps over which noise is correlated. Default: by expected error.")]
Json = Annotated[bool, running("--json", help="Print one JSON object on standard output.")]
