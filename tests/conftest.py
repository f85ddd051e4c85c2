"""Only what a bare GPU machine has may be imported here: torch, numpy, transformers and pytest."""

from pathlib import Path

import pytest
import torch

from flip.kernels.build import build_cpu_library
from flip.kernels.native import NativeKernels
from flip.kernels.twin import TorchKernels


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLIP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("FLIP_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        patch.delenv("FLIP_GLUE_DIR", raising=False)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """Reference values and real data, which are not part of the repository."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference values and GLUE files in ../shared")
    return folder


@pytest.fixture(scope="session", params=["native", "twin"])
def kernels(request):
    return NativeKernels(build_cpu_library()) if request.param == "native" else TorchKernels()
