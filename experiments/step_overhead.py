"""Counts and times what the host does in one step on the GPU's path, beside stock non-private training.

    python -m experiments.step_overhead

It needs no GPU. The model has twelve layers of width 8 and the batch is eight texts, so there is hardly any arithmetic.
flip's CUDA library is built for the emulator: its host code runs, and its launches are counted and skipped.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BertConfig, BertForSequenceClassification

from experiments.bench_step import random_text
from experiments.contenders import flip_step, stock_step, with_flips_adapters, with_pefts_adapters
from flip.engine.examples import Examples
from flip.engine.recipe import Precision
from flip.kernels.interface import Kernels
from flip.kernels.twin import TorchKernels
from tests.kernels.emulation import Emulator

CPU = torch.device("cpu")
# They spread as SST-2's do, so attention needs as many calls as for a batch of those.
LENGTHS = [4, 6, 7, 9, 12, 15, 20, 35]
HEADER = "| Training | Step | Operations | flip's launches | ms | Time against stock (quartiles) |\n" + "|---" * 6 + "|"


class Operations(TorchDispatchMode):
    """Those of torch's dispatcher, without the views, which start nothing on a device."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view
        return op(*args, **kwargs or {})


class GpuTwins(TorchKernels):
    """The twins, taking the path that they take on a GPU."""

    on_gpu = True


def operations(step: Callable[[], None]) -> int:
    with Operations() as counter:
        step()
    return counter.count


def narrow_bert(width: int = 8) -> Any:
    sizes = {"vocab_size": 100, "hidden_size": width, "num_attention_heads": 1, "intermediate_size": 4 * width}
    no_dropout = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    return BertForSequenceClassification(BertConfig.from_dict(sizes | no_dropout))


def in_vocabulary(batch: Examples) -> Examples:
    batch.tokens[:] %= 100
    return batch


def compare(kernels: Any, lora: bool, precision: Precision, turns: int) -> list[str]:
    batch = in_vocabulary(random_text(LENGTHS))
    ours, theirs = narrow_bert(), narrow_bert()
    if lora:
        ours, theirs = with_flips_adapters(ours), with_pefts_adapters(theirs)
    steps = {
        "flip, private": partial(flip_step(ours, batch, CPU, precision, clipping="global", kernels=kernels), None),
        "stock with peft" if lora else "stock": partial(stock_step(theirs, batch, CPU, precision), None),
    }
    times = [[_seconds(step) for step in steps.values()] for _ in range(3 + turns)][3:]
    launches, rows = ctypes.c_long.in_dll(ctypes.CDLL(kernels.library), "emulated_launches"), []
    for number, (name, step) in enumerate(steps.items()):
        launches.value, count = 0, 0
        count = operations(step)
        low, middle, high = statistics.quantiles(turn[number] / turn[-1] for turn in times)
        rows.append(
            f"| {'LoRA' if lora else 'Full'}, {precision} | {name} | {count:,} | {launches.value} "
            f"| {1000 * statistics.median(turn[number] for turn in times):.1f} "
            f"| {middle:.2f} ({low:.2f} to {high:.2f}) |"
        )
    return rows


def _seconds(step: Callable[[], None]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def stub_kernels() -> Kernels:
    kernels: Any = Emulator().kernels()
    ctypes.c_bool.in_dll(ctypes.CDLL(kernels.library), "emulated_kernels_are_stubs").value = True
    return kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=40)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a stub leaves its results unwritten, and a CPU is slow on some such values
    kernels = stub_kernels()
    print(HEADER)
    for lora in (False, True):
        print(*compare(kernels, lora, "fp32", options.turns), sep="\n", flush=True)


if __name__ == "__main__":
    main()
