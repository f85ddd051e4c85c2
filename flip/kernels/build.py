"""Compiles csrc/ with ninja on first use, into a cache keyed by the sources, the flags and the platform."""

import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ninja
import torch

from flip.storage import cache_home

logger = logging.getLogger(__name__)

# A wheel carries the sources inside the package; a checkout has them at its top.
_PACKAGED = Path(__file__).parent / "csrc"
SOURCES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "csrc"

_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fno-math-errno", "-ffp-contract=fast"]
# Apple's compiler has no OpenMP runtime. Elsewhere the kernels share torch's thread pool.
_THREAD_FLAG = "-fopenmp-simd" if sys.platform == "darwin" else "-fopenmp"
_VECTOR_FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512dq", "-mfma"]}


class BuildError(Exception):
    pass


def build_cpu_library(instruction_set: str | None = None) -> Path:
    """The shared library for an instruction set, by default the widest that this processor has."""
    instruction_set = instruction_set or torch.backends.cpu.get_cpu_capability()
    flags = [*_FLAGS, _THREAD_FLAG, *_VECTOR_FLAGS.get(instruction_set, [])]
    library = cache_home() / "kernels" / f"cpu-{_fingerprint(flags)}.so"
    if not library.exists():
        compiler = _find_compiler()
        logger.info("Compiling the CPU kernels, once for this machine")
        library.parent.mkdir(parents=True, exist_ok=True)
        # Built apart and moved in whole, so that two first runs cannot spoil each other's library.
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            _compile(Path(folder), shlex.join([*compiler, *flags])).replace(library)
    return library


def _fingerprint(flags: list[str]) -> str:
    digest = hashlib.sha256(repr((flags, sys.platform, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(SOURCES.rglob("*.*")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found (install g++, or name one in CXX)")


def _compile(folder: Path, command: str) -> Path:
    shutil.copytree(SOURCES, folder / "csrc")
    units = [source.stem for source in sorted((SOURCES / "cpu").glob("*.cpp"))]
    script = [
        f"compiler = {command.replace('$', '$$')}",
        "rule compile\n  command = $compiler -c $in -o $out",
        "rule link\n  command = $compiler -shared $in -o $out",
        *(f"build {unit}.o: compile csrc/cpu/{unit}.cpp" for unit in units),
        f"build kernels.so: link {' '.join(f'{unit}.o' for unit in units)}",
    ]
    (folder / "build.ninja").write_text("\n".join(script) + "\n")
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    result = subprocess.run([program], cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"the C++ compiler failed:\n{(result.stdout + result.stderr)[-1500:].strip()}")
    return folder / "kernels.so"
