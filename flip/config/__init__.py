"""The request for a run, and its options as flags, TOML keys and Python arguments."""

from flip.config.run_config import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_DELTA,
    DEFAULT_EPSILON,
    DEMO_MODEL,
    FILE_JOINER,
    GLUE_MODEL,
    Partition,
    RunConfig,
    TaskName,
)

__all__ = [
    "DEFAULT_BATCH_SIZE",
    "DEFAULT_DELTA",
    "DEFAULT_EPSILON",
    "DEMO_MODEL",
    "FILE_JOINER",
    "GLUE_MODEL",
    "Partition",
    "RunConfig",
    "TaskName",
]
