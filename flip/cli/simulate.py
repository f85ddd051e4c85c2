"""`flip simulate` and `flip resume`."""

from pathlib import Path
from typing import Annotated

import typer

import flip
from flip.cli import options
from flip.cli.options import federation, privacy, running, training
from flip.cli.outcome import reporting


def simulate(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[CONFIG.toml]", help="Settings; flags override them.", show_default=False),
    ] = None,
    task: Annotated[
        str | None,
        options.data(help="demo (default, synthetic), sst2, qnli, qqp, mnli, rte, mrpc, cola, stsb or wnli."),
    ] = None,
    glue_dir: Annotated[Path | None, options.data(help="GLUE's files. Default: FLIP_GLUE_DIR, else the hub.")] = None,
    data: Annotated[Path | None, options.data(help="Your own file of texts and labels, in place of a task.")] = None,
    eval_data: Annotated[
        Path | None, options.data(help="A public file to evaluate on. Default: held-out rows.")
    ] = None,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
    labels: options.Labels = None,
    max_length: Annotated[int | None, options.data(help="Tokens kept of an example. Default 128.")] = None,
    max_examples: Annotated[int | None, options.data(help="Train on a random subset of this size.")] = None,
    max_eval_examples: Annotated[int | None, options.data(help="Evaluate on a random subset of this size.")] = None,
    model: Annotated[
        str | None,
        options.model(help="Hub name or folder. Default: a 2-layer BERT for demo, else bert-base."),
    ] = None,
    train: Annotated[str | None, options.model(help="full (default), lora, bias or head.")] = None,
    head: Annotated[
        str | None, options.model(help="classifier (the stock head), mean (of the tokens) or auto (default).")
    ] = None,
    layers: Annotated[int | None, options.model(help="Train only this many top layers. Default: all.")] = None,
    lora_rank: Annotated[int | None, options.model(help="Default 8.")] = None,
    clients: Annotated[int | None, federation(help="Default 4.")] = None,
    partition: Annotated[
        str | None, federation(help="iid (default), linear, square, exponential or dirichlet.")
    ] = None,
    dirichlet_alpha: Annotated[float | None, federation(help="Smaller skews labels more. Default 0.5.")] = None,
    rounds: Annotated[int | None, federation(help="Default 5.")] = None,
    local_epochs: Annotated[float | None, federation(help="A client's work in a round. Default 1.")] = None,
    local_steps: Annotated[int | None, federation(help="The same in steps, in place of epochs.")] = None,
    fraction: Annotated[float | None, federation(help="Share of clients in each round. Default 1.")] = None,
    quorum: Annotated[int | None, federation(help="Updates that a round needs. Default: all.")] = None,
    round_timeout: Annotated[float | None, federation(help="Seconds that a round waits for a client.")] = None,
    epsilon: Annotated[
        str | None, privacy(help="For the whole run: one value, or one per client with commas. Default 6.")
    ] = None,
    delta: options.Delta = None,
    batch_size: Annotated[int | None, privacy(help="Default 256, or the smallest client's size if less.")] = None,
    clip_norm: options.ClipNorm = None,
    accountant: options.Accountant = None,
    sampler: options.Sampler = None,
    adjacency: options.Adjacency = None,
    clipping: options.Clipping = None,
    noise: options.Noise = None,
    bands: Annotated[int | None, privacy(help="Of correlated noise. Default: by expected error.")] = None,
    no_privacy: Annotated[bool | None, privacy("--no-privacy", help="The baseline: no clipping or noise.")] = None,
    learner: Annotated[str | None, training(help="backprop (default) or forward.")] = None,
    repeats: Annotated[int | None, training(help="The forward learner's perturbations. Default 8.")] = None,
    optimizer: Annotated[str | None, training(help="adam (default) or sgd.")] = None,
    learning_rate: Annotated[float | None, training(help="Default: by optimiser and model width.")] = None,
    momentum: Annotated[float | None, training(help="Default 0.9 for adam, 0 for sgd.")] = None,
    weight_decay: Annotated[float | None, training(help="Decoupled. Default 0.")] = None,
    out: Annotated[Path | None, running(help="A new run folder. Default: one under runs/.")] = None,
    seed: Annotated[int | None, running(help="Fixes partitions and new weights, never noise. Default 0.")] = None,
    device: Annotated[str | None, running(help="auto (default), cpu, cuda or cuda:N.")] = None,
    token_budget: Annotated[int | None, running(help="Tokens in a micro-batch; lower saves memory.")] = None,
    precision: Annotated[str | None, running(help="fp32 (default) or bf16.")] = None,
    engine: Annotated[str | None, running(help="local: all clients in this process.")] = None,
    pause: Annotated[bool | None, running("--pause", help="Pause after each round, until flip resume.")] = None,
    dry_run: Annotated[bool | None, running("--dry-run", help="Show each client's plan; train nothing.")] = None,
    as_json: options.Json = False,
) -> None:
    """Run a private federation on this machine."""
    flags = {name: value for name, value in locals().items() if value is not None and name not in ("file", "as_json")}
    with reporting(as_json) as outcome:
        config = flip.RunConfig.from_file(file, **flags) if file else flip.RunConfig(**flags)

        from flip.cli.display import Display

        with Display(outcome) as display:
            display.conclude(flip.simulate(config, observer=display))


def resume(
    run: Annotated[Path, typer.Argument(help="The run's folder.", show_default=False)],
    as_json: options.Json = False,
) -> None:
    """Finish a stopped, failed or killed run, within the same budget."""
    with reporting(as_json) as outcome:
        from flip.cli.display import Display

        with Display(outcome) as display:
            display.conclude(flip.resume(run, observer=display))
