"""`make gpu-check`: the kernel tests on this machine's GPU, and then the step benchmark as one table.

It needs only torch, transformers, ninja, nvcc and pytest, and no network.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))  # so that it runs from a checkout where flip is not installed

TESTS = ["tests/kernels", "tests/engine/test_gpu_step.py"]
WORKLOADS = [
    ("bert-base", "long", "bf16"),
    ("bert-base", "short", "bf16"),
    ("gpt2", "long", "bf16"),
    ("bert-base", "long", "fp32"),
]
REPEATS = 7


def find_gpu() -> None:
    try:
        import torch
    except ImportError:
        sys.exit(f"gpu-check needs torch, and {sys.executable} has none: name another Python in PYTHON")
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} finds none")


def tests_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", *TESTS]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the machine's own plugins are unknown
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode == 0


def benchmark(device_name: str) -> bool:
    """Prints the table. A workload that fails gets a row that says so, and the others still run."""
    import torch

    from experiments import bench_step

    device, rows, all_ran = torch.device(device_name), [], True
    for model, text, precision in WORKLOADS:
        work = bench_step.workload(model, text, device, "bf16" if precision == "bf16" else "fp32", None)
        try:
            rows += bench_step.compare(work, work.contenders(), REPEATS)
        except (RuntimeError, ValueError) as error:
            rows.append(f"| {work} | failed: {str(error).partition(chr(10))[0][:200]} |")
            all_ran = False
    print("", bench_step.describe(device, "fp32"), "", bench_step.HEADER, *rows, "", sep="\n")
    return all_ran


def main() -> None:
    start = time.monotonic()
    find_gpu()
    passed, ran = tests_pass(), benchmark("cuda")
    print("The goal for bert-base on an H100: flip's speed is 0.90x of non-private training, and 1.50x of Opacus.")
    print(f"The kernel tests {'passed' if passed else 'FAILED'}. In all this took {time.monotonic() - start:.0f} s.")
    sys.exit(0 if passed and ran else 1)


if __name__ == "__main__":
    main()
