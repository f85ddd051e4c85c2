"""`flip plan`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flip
from flip.cli import options
from flip.cli.options import federation, privacy, running
from flip.cli.outcome import reporting
from flip.cli.plan_fit import fit as fit_command
from flip.cli.plan_input import numbers, variants
from flip.errors import InputError, RunError

if TYPE_CHECKING:
    from flip.config import RunConfig
    from flip.planner.fit import Fit
    from flip.planner.options import Option

USUAL_TOKENS = 32

cap = partial(typer.Option, rich_help_panel="Caps", show_default=False)


def register(app: typer.Typer) -> None:
    group = typer.Typer(rich_markup_mode="rich")
    example = "Example: flip plan --task sst2 --epsilon 3 --max-minutes 5 --out plan.toml"
    group.callback(invoke_without_command=True, epilog=example)(plan)
    example = "Example: flip plan fit pilots --task sst2 --models google/bert_uncased_L-2_H-128_A-2 --validate"
    group.command("fit", cls=options.with_run_options(*options.READING), epilog=example)(fit_command)
    app.add_typer(group, name="plan")


def plan(
    context: typer.Context,
    file: Annotated[Path | None, options.data("--config", help="A run's settings, as TOML; flags override.")] = None,
    task: Annotated[str | None, options.data(help="A task of flip simulate. For sst2, flip ships a fit.")] = None,
    glue_dir: Annotated[Path | None, options.data(help="GLUE's files. Default: FLIP_GLUE_DIR, else the hub.")] = None,
    data: Annotated[Path | None, options.data(help="Your own file. Only its number of rows is used.")] = None,
    examples: Annotated[
        str | None, options.data(help="A client's size, or one per client with commas. Default: count the data.")
    ] = None,
    tokens: Annotated[float | None, options.data(help="Mean length of an example. Default: the fit's, or 32.")] = None,
    models: Annotated[
        str | None,
        options.model("--models", "--model", help="Candidates, with commas; NAME:head sets one's training mode."),
    ] = None,
    train: Annotated[str | None, options.model(help="full (default), lora, bias or head.")] = None,
    fit: Annotated[Path | None, options.model(help="What flip plan fit wrote. Default: the task's own.")] = None,
    clients: Annotated[int | None, federation(help="Default 4.")] = None,
    rounds: Annotated[int | None, federation(help="Default 5.")] = None,
    batch_sizes: Annotated[
        str | None, federation("--batch-sizes", "--batch-size", help="With commas. Default: 64, 128, ...")
    ] = None,
    steps: Annotated[
        str | None, federation(help="A client's, with commas. Default: the most within the caps, or a pass a round.")
    ] = None,
    epsilon: Annotated[str | None, privacy(help="One value, or one per client with commas. Default 6.")] = None,
    delta: Annotated[float | None, privacy(help="Default 1e-6.")] = None,
    accountant: Annotated[str | None, privacy(help="pld (default, tightest), rdp or fsrdp.")] = None,
    sampler: Annotated[str | None, privacy(help="Default: the one that suits the accountant.")] = None,
    adjacency: Annotated[str | None, privacy(help="add-remove (default), replace-one or zero-out.")] = None,
    noise: Annotated[str | None, privacy(help="independent (default), bsr or bisr.")] = None,
    bands: Annotated[int | None, privacy(help="Of correlated noise. Default: those with the least error.")] = None,
    max_flops: Annotated[float | None, cap(help="Compute of all clients together.")] = None,
    max_minutes: Annotated[float | None, cap(help="Time for a simulation on this machine's processor.")] = None,
    max_memory: Annotated[float | None, cap(help="Peak memory, in GB.")] = None,
    max_advantage: Annotated[float | None, cap(help="Membership advantage, from 0 to 1.")] = None,
    out: Annotated[Path | None, running(help="A new TOML file for the recommended run.")] = None,
    as_json: options.Json = False,
) -> None:
    """Compare batch sizes, steps and models from public numbers. With a fit, recommend a run."""
    if context.invoked_subcommand:
        return
    given = {name: value for name, value in locals().items() if value is not None and name != "out"}
    with reporting(as_json) as outcome:
        from flip.cli import plan_display
        from flip.planner import advice
        from flip.planner.fit import read_fit, shipped_fit
        from flip.planner.options import Caps

        flags = {name: value for name, value in given.items() if name in flip.RunConfig.model_fields}
        caps = Caps(flops=max_flops, minutes=max_minutes, memory=max_memory, advantage=max_advantage)
        known = read_fit(fit) if fit else None
        if known and known.setup.task and not (file or task or data):
            flags["task"] = known.setup.task
        config, sizes = _federation(file, flags, numbers("examples", examples, int))
        known = known or (None if config.data else shipped_fit(config.task))
        if out and not known:
            raise InputError("out is set, but only a fit can recommend a run: give --fit, or --task sst2")
        bases = _bases(config, sizes, known, models, tokens)
        chosen = numbers("batch_sizes", batch_sizes, int), numbers("steps", steps, int)
        outcome.result = plan_display.show_options(bases, caps, *chosen)
        try:
            best = advice.frontier(known, bases, caps, *chosen) if known else []
        except advice.OutsideFit as reason:
            if out or fit:
                raise RunError(f"no recommendation: {reason}") from None
            best, outcome.result["refusal"] = [], str(reason)
            print(f"No recommendation: {reason}.")
        outcome.result |= plan_display.show_advice(known, best)
        if out:
            _write_new(out, best[-1].option.config)
            if examples:
                print("The prediction is for the sizes given. Check with --dry-run that the data gives the same.")


def _federation(file: Path | None, flags: dict[str, Any], sizes: list[int]) -> tuple["RunConfig", list[int]]:
    """The settings, and the clients' sizes."""
    from flip.data.loading import load_task, with_absolute_paths
    from flip.data.partitions import shards_of

    if len(sizes) > 1 and flags.setdefault("clients", len(sizes)) != len(sizes):
        raise InputError(f"examples has {len(sizes)} values for {flags['clients']} clients: give one, or one for each")
    config = flip.RunConfig.from_file(file, **flags) if file else flip.RunConfig(**flags)
    if config.no_privacy:
        raise InputError("no_privacy is set: the planner is for private runs")
    if not sizes:
        config = with_absolute_paths(config)
        sizes = [len(shard) for shard in shards_of(config, load_task(config))]
        return config.replace(clients=len(sizes)), sizes
    sizes = sizes * config.clients if len(sizes) == 1 else sizes
    if len(set(sizes)) == 1:  # so that a simulation of the recommended run has clients of this size
        config = config.replace(max_examples=sum(sizes), partition="iid")
    return config, sizes


def _bases(
    config: "RunConfig", sizes: list[int], fit: "Fit | None", models: str | None, tokens: float | None
) -> list["Option"]:
    """A run of each candidate model. Where the fit has pilots of one, it takes their settings."""
    from flip.config import DEFAULT_BATCH_SIZE, DEMO_MODEL, GLUE_MODEL
    from flip.federation.correlation import settle_noise
    from flip.mechanism import check_positive
    from flip.planner.advice import fitted_options
    from flip.planner.costs import read_shape
    from flip.planner.options import Option

    if tokens is not None:
        check_positive("tokens", tokens)
    config = config.replace(batch_size=min(config.batch_size or DEFAULT_BATCH_SIZE, *sizes))
    bases = []
    for asked in variants(config, models) if models else [config]:
        fitted = fitted_options(fit, asked, sizes, length=tokens) if fit else []
        bases += fitted or [
            Option(asked.replace(model=model), tuple(sizes), read_shape(model), tokens or USUAL_TOKENS)
            for model in ([asked.model] if asked.model else [DEMO_MODEL, GLUE_MODEL])
        ]

    def settle(run: "RunConfig") -> "RunConfig":
        return settle_noise(run, sizes, labels=2, device=None)[0]

    return [replace(base, settle=settle) for base in bases]


def _write_new(path: Path, config: "RunConfig") -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(config.to_toml())
    except OSError as error:
        raise InputError(f"out is {path}: {error.strerror}. Choose another file") from None
    print(f"To run it: flip simulate {path}")
