"""Time and peak memory of a deployed round, and of a simulation as it grows. Linux only.

python -m experiments.bench_federation round [--model NAME]
python -m experiments.bench_federation clients [--counts 4,100] [--engine local|ray]
python -m experiments.bench_federation scale    # reads SST-2 from FLIP_GLUE_DIR
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from flip.config import DEMO_MODEL, GLUE_MODEL

FLIP = [sys.executable, "-m", "flip"]


def usage(pid: int) -> tuple[float, float]:
    """Peak resident gigabytes, and processor seconds."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return int(status["VmHWM"].split()[0]) * 1024 / 1e9, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def follow(command: list[str]) -> tuple[float, float]:
    """The command's own usage when last seen, without that of its children."""
    seen = (0.0, 0.0)
    with subprocess.Popen([*FLIP, *command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                seen = usage(process.pid)
            except (OSError, KeyError):  # it is ending
                break
            time.sleep(0.2)
    if process.returncode:
        sys.exit(f"flip {command[0]} failed")
    return seen


def deployed_round(folder: Path, model: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    follow(["deploy", "init", str(folder), "--host=127.0.0.1", f"--port={port}", "--clients=a,b"])
    site = ["--task=demo", "--max-examples=200", "--max-epsilon=8"]
    commands = {
        "server": ["server", str(folder / "server")],
        "site a": ["client", str(folder / "a"), *site, "--shard=1/2"],
        "site b": ["client", str(folder / "b"), *site, "--shard=2/2"],
    }
    with ExitStack() as running:
        pids = {}
        for name, command in commands.items():
            process = running.enter_context(subprocess.Popen([*FLIP, *command]))
            running.callback(process.terminate)
            pids[name] = process.pid
        while not (folder / "server" / "control.sock").exists():
            time.sleep(0.2)
        work = ["--rounds=1", "--local-steps=2", "--batch-size=8", "--max-eval-examples=16", f"--out={folder / 'run'}"]
        started = time.monotonic()
        figures = {"submit": follow(["submit", str(folder / "server"), f"--model={model}", *work])}
        seconds = time.monotonic() - started
        for name in ("site a", "site b"):
            pids[f"{name}'s SuperNode"] = int(Path(f"/proc/{pids[name]}/task/{pids[name]}/children").read_text())
        figures |= {name: usage(pid) for name, pid in pids.items()}
    run = folder / "run"
    in_round = (run / "checkpoint.safetensors").stat().st_mtime - (run / "config.json").stat().st_mtime
    print(f"{(run / 'checkpoint.safetensors').stat().st_size / 1e6:.0f} MB each way for each site")
    print(f"{seconds:.0f} s in all, {in_round:.0f} s from reserving to the checkpoint, load {os.getloadavg()[0]:.1f}")
    for name, (gigabytes, processor_seconds) in figures.items():
        print(f"{name:20}{gigabytes:6.2f} GB{processor_seconds:6.0f} processor s")


def many_clients(folder: Path, counts: list[int], engine: str) -> None:
    work = ["--rounds=1", "--local-steps=1", "--batch-size=16", "--max-examples=4000", f"--engine={engine}"]
    for count in counts:
        gigabytes, seconds = follow(["simulate", f"--clients={count}", *work, f"--out={folder / str(count)}"])
        print(f"{count:5} clients{gigabytes:7.3f} GB{seconds:6.0f} processor s", flush=True)


def tenfold(folder: Path) -> None:
    """Each of the larger jobs has ten times the steps."""
    sst2 = Path(os.environ["FLIP_GLUE_DIR"]) / "SST-2"
    header, rows = (sst2 / "train.tsv").read_text(encoding="utf-8").split("\n", 1)
    (folder / "SST-2").mkdir()
    (folder / "SST-2" / "train.tsv").write_text(f"{header}\n{rows * 10}", encoding="utf-8")
    shutil.copy(sst2 / "dev.tsv", folder / "SST-2")
    jobs = {
        "SST-2 as it is": ["--local-steps=2"],
        "ten times the rows": ["--local-steps=20", f"--glue-dir={folder}"],
        "ten times the clients": ["--local-steps=2", "--clients=40"],
        "ten times the rounds": ["--local-steps=2", "--rounds=50"],
    }
    for name, work in jobs.items():
        gigabytes, seconds = follow(
            ["simulate", "--task=sst2", f"--model={DEMO_MODEL}", *work, f"--out={folder / name}"]
        )
        print(f"{name:24}{gigabytes:6.2f} GB{seconds:6.0f} processor s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["round", "clients", "scale"])
    parser.add_argument("--model", default=GLUE_MODEL)
    parser.add_argument("--counts", default="4,100")
    parser.add_argument("--engine", default="local")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        os.environ["FLIP_STATE_DIR"] = f"{folder}/state"
        if arguments.what == "round":
            deployed_round(Path(folder), arguments.model)
        elif arguments.what == "scale":
            tenfold(Path(folder))
        else:
            many_clients(Path(folder), [int(count) for count in arguments.counts.split(",")], arguments.engine)


if __name__ == "__main__":
    main()
