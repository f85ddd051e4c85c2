from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flip.kernels import load_kernels
from flip.kernels.build import build_cpu_library
from flip.kernels.native import NativeKernels


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLIP_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache" / "kernels"


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "no C++ compiler"), ("false", "compiler failed")])
def test_without_a_compiler_the_twin_runs_and_says_so(compiler, cause, empty_cache, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    assert load_kernels.__wrapped__(torch.device("cpu"), torch.float32).backend == "torch"
    assert "slower PyTorch kernels" in caplog.text
    assert cause in caplog.text


def test_two_first_builds_leave_one_library_that_needs_no_compiler_again(empty_cache, monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        built = set(pool.map(build_cpu_library, [None, None]))
    assert built == set(empty_cache.iterdir())
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert isinstance(load_kernels.__wrapped__(torch.device("cpu"), torch.float32), NativeKernels)
