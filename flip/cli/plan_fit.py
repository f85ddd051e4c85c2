"""`flip plan fit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import flip
from flip.cli import options
from flip.cli.options import federation, running, training
from flip.cli.outcome import reporting
from flip.cli.plan_input import numbers, variants
from flip.errors import InputError

if TYPE_CHECKING:
    from flip.config import RunConfig
    from flip.planner.fit import Fit

_DATA_SETTINGS = {
    *("task", "glue_dir", "data", "eval_data", "text_column", "pair_column", "label_column", "labels"),
    *("max_examples", "max_eval_examples", "clients", "device"),
}


def fit(
    folder: Annotated[Path, typer.Argument(help="For the pilots and fit.json. Give it again to resume.")],
    models: Annotated[
        str, options.model("--models", "--model", help="With commas; NAME:head sets one's training mode.")
    ],
    task: Annotated[str | None, options.data(help="A task of flip simulate. Default demo.")] = None,
    glue_dir: Annotated[Path | None, options.data(help="GLUE's files. Default: FLIP_GLUE_DIR, else the hub.")] = None,
    data: Annotated[Path | None, options.data(help="A file like your private data. It needs --public.")] = None,
    public: Annotated[bool, options.data("--public", help="Declare that the file needs no protection.")] = False,
    eval_data: Annotated[Path | None, options.data(help="A file to evaluate on. Default: held-out rows.")] = None,
    max_length: Annotated[int | None, options.data(help="Tokens kept of an example. Default 128.")] = None,
    max_examples: Annotated[int | None, options.data(help="Train on a random subset of this size.")] = None,
    max_eval_examples: Annotated[int | None, options.data(help="Evaluate on a random subset of this size.")] = None,
    train: Annotated[str | None, options.model(help="full (default), lora, bias or head.")] = None,
    head: Annotated[str | None, options.model(help="auto (default), classifier or mean.")] = None,
    clients: Annotated[int | None, federation(help="Default 4.")] = None,
    rounds: Annotated[int, federation(help="Each gives one point of a curve. Default 18.")] = 18,
    local_steps: Annotated[int, federation(help="Steps in a round. Default 10.")] = 10,
    batch_size: Annotated[int, federation(help="The fit answers for a quarter to four times it. Default 256.")] = 256,
    ratios: Annotated[
        str, training(help="Noise on the clients' averaged mean gradient, with commas. Default: 5 from 3e-4 to 2e-2.")
    ] = "0.0003,0.00085,0.0025,0.007,0.02",
    learning_rates: Annotated[str | None, training(help="With commas. Default: that of flip simulate.")] = None,
    optimizer: Annotated[str | None, training(help="adam (default) or sgd.")] = None,
    clip_norm: Annotated[float | None, training(help="Default 1.")] = None,
    seeds: Annotated[int, training(help="Repeats of each pilot, and of the comparison. Default 1.")] = 1,
    monotone_loss: Annotated[
        bool,
        training("--monotone-loss", help="Fit a loss that falls with steps and rises with noise, as the score does."),
    ] = False,
    validate: Annotated[bool, running("--validate", help="Then test the predictions on real runs.")] = False,
    epsilon: Annotated[float, running(help="At which --validate compares with the default. Default 6.")] = 6.0,
    compared_examples: Annotated[
        int | None, running(help="Examples for that comparison, if fewer than the pilots'.", min=1)
    ] = None,
    device: Annotated[str | None, running(help="auto (default), cpu, cuda or cuda:N.")] = None,
    as_json: options.Json = False,
) -> None:
    """Train pilots on public data, and fit how loss and accuracy follow from model, steps and noise."""
    given = {
        name: value for name, value in locals().items() if value is not None and name != "epsilon"
    } | options.given_options()
    with reporting(as_json) as outcome:
        if data and not public:
            raise InputError(f"data is {data}, and pilots give it no privacy: if it needs none, add --public")

        from flip.cli.plan_display import show_fit
        from flip.cli.progress import progress_bar
        from flip.data.loading import load_task, with_absolute_paths
        from flip.engine.devices import choose_device
        from flip.planner import pilots, validation
        from flip.planner.fit import FIT_FILE

        flags = {name: value for name, value in given.items() if name in flip.RunConfig.model_fields}
        config = with_absolute_paths(flip.RunConfig(**flags))
        real = flip.RunConfig(**config.model_dump(include=_DATA_SETTINGS, exclude_unset=True), epsilon=epsilon)
        rates: list[float | None] = [*numbers("learning_rates", learning_rates, float)] or [None]
        configs = [each.replace(learning_rate=rate) for each in variants(config, models) for rate in rates]
        grid, on_device = pilots.Grid(configs, numbers("ratios", ratios, float), seeds), choose_device(config.device)
        loaded = load_task(config)

        outcome.advice = "Finished pilots and runs are kept: give the same command to go on."
        with pilots.holding(folder):
            with progress_bar("Pilots") as advance:
                result = pilots.run_pilots(
                    grid, loaded, folder, device=on_device, monotone_loss=monotone_loss, on_round=advance
                )
            result = _with_earlier_trials(result, folder)
            if validate and not result.trials:
                result = validation.freeze(result, real, compared_examples)
            elif validate and (earlier := validation.contest(result)) and earlier.epsilon != epsilon:
                raise InputError(
                    f"epsilon is {epsilon:g}, but {FIT_FILE} is validated at {earlier.epsilon:g}: delete it"
                )
            validation.save(result, folder)
            if validate:
                result = validation.measure(result, real, folder, device=on_device, finish=_finish)
        outcome.result = {"fit": str(folder / FIT_FILE), **show_fit(result)}
        print(f"To use it: flip plan --fit {folder}")


def _with_earlier_trials(fit: "Fit", folder: Path) -> "Fit":
    """Held-out runs stay with the pilots that predicted them."""
    from flip.planner.fit import read_fit

    try:
        earlier = read_fit(folder)
    except InputError:
        return fit
    return earlier if earlier.model_dump(exclude={"trials"}) == fit.model_dump(exclude={"trials"}) else fit


def _finish(config: "RunConfig") -> None:
    from flip.runs.folder import RunFolder

    if config.out and RunFolder(config.out).holds_a_run():
        flip.resume(config.out)
    else:
        flip.simulate(config)
