"""Times one training step of flip against its peers, interleaved, and measures each one's peak memory.

    python experiments/bench_step.py --glue-dir glue_data

Weights are random. Without --glue-dir the short sentences are random too, and no network is needed.
"""

import argparse
import os
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that it runs from a checkout where flip is not installed

from experiments.contenders import Step, flip_step, opacus_step, stock_step
from flip.engine.examples import Examples
from flip.kernels import load_kernels

warnings.filterwarnings("ignore", message="Full backward hook")  # Opacus's hooks on the embeddings


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    short_batch: int
    long_batch: int
    repeats: int


MODELS = {"2-layer": Size(2, 128, 550, 128, repeats=15), "bert-base": Size(12, 768, 64, 16, repeats=7)}
CONTENDERS: dict[str, Callable[..., Step]] = {
    "flip": partial(flip_step, private=True),
    "flip without privacy": partial(flip_step, private=False),
    "Opacus ghost, sorted": opacus_step,
    "stock non-private": stock_step,
    "stock non-private, sorted": stock_step,
}
PEER_TOKEN_BUDGETS = [8192, 4096, 2048, 1024, 512, 256]


def short_sentences(count: int, glue_dir: Path | None) -> Examples:
    generator = np.random.default_rng(0)
    if glue_dir is None:  # about the lengths of SST-2's training set
        return random_text(np.minimum(3 + generator.exponential(10.8, count), 66).astype(int).tolist())
    rows = (glue_dir / "SST-2" / "train.tsv").read_text(encoding="utf-8").splitlines()[1:]
    texts, labels = zip(*(rows[i].split("\t") for i in generator.permutation(len(rows))[:count]), strict=True)
    encoded = AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")(list(texts))
    return Examples.from_lists(encoded["input_ids"], encoded["token_type_ids"], np.array(labels).astype(np.int64))


def random_text(lengths: list[int]) -> Examples:
    generator = np.random.default_rng(0)
    tokens = [generator.integers(1000, 30000, length).tolist() for length in lengths]
    return Examples.from_lists(tokens, [[0] * length for length in lengths], generator.integers(2, size=len(lengths)))


def build(contender: str, size: Size, batch: Examples, device: torch.device) -> Step:
    config = BertConfig.from_dict(
        {
            "num_hidden_layers": size.layers,
            "hidden_size": size.width,
            "intermediate_size": 4 * size.width,
            "num_attention_heads": size.width // 64,
            "hidden_dropout_prob": 0.0,
            "attention_probs_dropout_prob": 0.0,
        }
    )
    torch.manual_seed(0)
    return CONTENDERS[contender](BertForSequenceClassification(config), batch, device)


def timed(step: Step, token_budget: int | None, device: torch.device) -> tuple[float, float]:
    """Seconds on the clock, and seconds of processor time."""
    wall, processor = time.perf_counter(), time.process_time()
    step(token_budget)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - wall, time.process_time() - processor


def fastest_budget(step: Step, batch: Examples, device: torch.device) -> int:
    """A peer with sorted micro-batches gets whichever size of them suits it best."""
    padded = len(batch) * batch.lengths.max()
    budgets = [budget for budget in PEER_TOKEN_BUDGETS if padded / 64 <= budget < 2 * padded]
    return min(budgets, key=lambda budget: min(timed(step, budget, device)[0] for _ in range(2)))


def peak_megabytes(contender: str, size: Size, batch: Examples, budget: int | None, device: torch.device) -> float:
    """Runs in a fresh process: the growth of its memory from after the imports to the peak of three steps."""

    def resident(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6

    before = resident("VmRSS")
    step = build(contender, size, batch, device)
    for _ in range(3):
        step(budget)
    return torch.cuda.max_memory_allocated() / 1e6 if device.type == "cuda" else resident("VmHWM") - before


def compare(size: Size, batch: Examples, device: torch.device, repeats: int) -> None:
    names = [name for name in CONTENDERS if "Opacus" not in name or find_spec("opacus")]
    steps = {name: build(name, size, batch, device) for name in names}
    budgets = {name: fastest_budget(steps[name], batch, device) for name in names if name.endswith("sorted")}
    turns = [{name: timed(steps[name], budgets.get(name), device) for name in names} for _ in range(1 + repeats)][1:]
    steps.clear()

    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = {
            name: pool.submit(peak_megabytes, name, size, batch, budgets.get(name), device).result() for name in names
        }

    print("| Step | ms | CPU ms | flip's time / this (range) | Speed-up | Peak MB | flip's peak / this |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        wall, processor = (1000 * statistics.median(turn[name][clock] for turn in turns) for clock in (0, 1))
        ratios = [turn["flip"][0] / turn[name][0] for turn in turns]
        ratio = statistics.median(ratios)
        label = f"{name} ({budgets[name]} tokens)" if name in budgets else name
        print(
            f"| {label} | {wall:.0f} | {processor:.0f} | {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {1 / ratio:.2f}x | {peaks[name]:.0f} | {peaks['flip'] / peaks[name]:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--glue-dir", type=Path, default=os.environ.get("FLIP_GLUE_DIR"))
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--texts", nargs="+", choices=["short", "long"], default=["short", "long"])
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    device = options.device
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}, ", end="")
    print(f"kernels: {load_kernels(device, torch.float32).backend}")
    for model in options.models:
        size = MODELS[model]
        for text in options.texts:
            if text == "short":
                batch = short_sentences(size.short_batch, options.glue_dir)
                title = "SST-2 text" if options.glue_dir else "random text of SST-2's lengths"
            else:
                batch, title = random_text([128] * size.long_batch), "length 128"
            print(f"\n### {model}, {title}: {len(batch)} examples, {len(batch.tokens)} tokens\n", flush=True)
            compare(size, batch, device, options.repeats or size.repeats)


if __name__ == "__main__":
    main()
