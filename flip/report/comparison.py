"""How runs differ from each other."""

from typing import Any

from flip.runs.folder import Run

_WITHOUT_EFFECT = {"out", "dry_run", "pause", "glue_dir", "token_budget"}
_PRIVACY = {"epsilon", "delta", "clip_norm", "accountant", "sampler", "adjacency", "clipping", "noise", "bands"}


def differences(runs: list[Run]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all the runs that it applies to, with its value in each."""
    settings = [_settings(run) for run in runs]
    names = dict.fromkeys(name for each in settings for name in each)
    return {
        name: [each.get(name) for each in settings]
        for name in names
        if len({repr(each[name]) for each in settings if name in each}) > 1
    }


def variant_names(runs: list[Run]) -> list[str]:
    """A name for each run that its repeats, and the same settings at another epsilon, share."""
    differing = {name: values for name, values in differences(runs).items() if name not in ("seed", "epsilon")}
    return [
        ", ".join(f"{name} {values[index]}" for name, values in differing.items()) or "private runs"
        for index in range(len(runs))
    ]


def incomparable(runs: list[Run]) -> list[str]:
    """Why these runs' figures should not be read side by side."""
    private = [run.summary for run in runs if run.summary.epsilon is not None]
    reasons = []
    if len(deltas := {str(each.delta) for each in private}) > 1:
        reasons.append(f"Delta differs ({', '.join(sorted(deltas))}), so equal epsilons are not equal guarantees.")
    if len(kinds := {str(each.adjacency) for each in private}) > 1:
        reasons.append(f"Adjacency differs ({', '.join(sorted(kinds))}), so these epsilons measure different things.")
    if len({run.config.data_name for run in runs}) > 1:
        reasons.append("The data differs, so the scores come from different evaluation sets.")
    return reasons


def _settings(run: Run) -> dict[str, Any]:
    return run.config.model_dump(mode="json", exclude=_WITHOUT_EFFECT | (_PRIVACY if run.config.no_privacy else set()))
