"""The failures that flip explains to its user. No message quotes a training example."""


class InputError(ValueError):
    """A setting or file is wrong. The message names the field, the value and the remedy."""


class RunError(RuntimeError):
    """A run failed or was refused."""
