"""`flip simulate`, `flip submit` and `flip resume`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

import flip
from flip.cli import options
from flip.cli.options import federation, privacy, running, training
from flip.cli.outcome import reporting

Quorum = Annotated[int | None, federation(help="Updates that a round needs. Default: all.")]
RoundTimeout = Annotated[
    float | None, federation(help="Seconds that a round waits for a client. Default: 3600 for sites, else no limit.")
]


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
    data: Annotated[
        list[str] | None, options.data(help="Your own file, in place of a task. Repeat it for a file a client.")
    ] = None,
    eval_data: Annotated[
        Path | None, options.data(help="A public file to evaluate on. Default: held-out rows.")
    ] = None,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
    client_column: Annotated[str | None, options.data(help="The column that names each row's client.")] = None,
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
    quorum: Quorum = None,
    round_timeout: RoundTimeout = None,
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
    reset_moments: Annotated[
        bool | None, training("--reset-moments", help="Start the optimiser afresh in each round.")
    ] = None,
    weight_decay: Annotated[float | None, training(help="Decoupled. Default 0.")] = None,
    out: Annotated[Path | None, running(help="A new run folder. Default: one under runs/.")] = None,
    seed: Annotated[int | None, running(help="Fixes partitions and new weights, never noise. Default 0.")] = None,
    device: Annotated[str | None, running(help="auto (default), cpu, cuda or cuda:N.")] = None,
    token_budget: Annotated[int | None, running(help="Tokens in a micro-batch; lower saves memory.")] = None,
    precision: Annotated[str | None, running(help="fp32 (default) or bf16.")] = None,
    engine: Annotated[str | None, running(help="local (default): in this process. ray: in parallel.")] = None,
    pause: Annotated[bool | None, running("--pause", help="Pause after each round, until flip resume.")] = None,
    dry_run: Annotated[bool | None, running("--dry-run", help="Show each client's plan; train nothing.")] = None,
    as_json: options.Json = False,
) -> None:
    """Run a private federation on this machine."""
    _start(**locals())


def submit(
    server: Annotated[Path, typer.Argument(metavar="DIR/server", help="The server's folder.", show_default=False)],
    *,
    data: Annotated[list[str] | None, options.data(help="The same as --eval-data: sites keep their own.")] = None,
    eval_data: Annotated[Path | None, options.data(help="A public file to evaluate on. Default: the task's.")] = None,
    clients: Annotated[int | None, federation(help="Take the first so many sites to connect. Default: all.")] = None,
    sites: Annotated[str | None, federation(help="Their names, with commas. Default: all.")] = None,
    partition: Annotated[str | None, typer.Option(hidden=True)] = None,
    dirichlet_alpha: Annotated[float | None, typer.Option(hidden=True)] = None,
    max_examples: Annotated[int | None, typer.Option(hidden=True)] = None,
    client_column: Annotated[str | None, typer.Option(hidden=True)] = None,
    engine: Annotated[str | None, typer.Option(hidden=True)] = None,
    **shared: Any,
) -> None:
    """Run a federation on a deployment's sites, from the server's machine."""
    own = {name: value for name, value in locals().items() if name not in ("server", "shared")}
    _start(**own, **shared, deployment=server)


def _share_options() -> None:
    """`flip submit` takes the options of `flip simulate`, in their order, and rewords those that it lists itself."""
    server, *own, _ = inspect.signature(submit).parameters.values()
    merged = dict(inspect.signature(simulate).parameters) | {parameter.name: parameter for parameter in own}
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in merged.values()]
    submit.__signature__ = inspect.Signature([server, *keywords])  # type: ignore[attr-defined]
    submit.__annotations__ = {parameter.name: parameter.annotation for parameter in (server, *keywords)}


_share_options()


def resume(
    run: Annotated[Path, typer.Argument(help="The run's folder.", show_default=False)],
    quorum: Annotated[int | None, federation(help="In place of the run's own, to go on without a client.")] = None,
    round_timeout: Annotated[float | None, federation(help="In place of the run's own.")] = None,
    as_json: options.Json = False,
) -> None:
    """Finish a stopped, failed or killed run, within the same budget."""
    with reporting(as_json) as outcome:
        from flip.cli.display import Display

        with Display(outcome) as display:
            display.conclude(flip.resume(run, quorum=quorum, round_timeout=round_timeout, observer=display))


def _start(*, file: Path | None, as_json: bool, **given: Any) -> None:
    flags = {name: value for name, value in given.items() if value is not None}
    with reporting(as_json) as outcome:
        config = flip.RunConfig.from_file(file, **flags) if file else flip.RunConfig(**flags)

        from flip.cli.display import Display

        with Display(outcome) as display:
            display.conclude(flip.simulate(config, observer=display))
