"""Switches off the calls that flip's dependencies make to outside hosts by default."""

import os

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}
# For as long as flip uses Ray. `flower/ray_grid.py` sees to the metadata probes, which have no switch.
RAY_SWITCHES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}


def switch_off() -> None:
    """Must run before Flower or Hugging Face is imported: they read these variables once."""
    os.environ.update(SWITCHES)
