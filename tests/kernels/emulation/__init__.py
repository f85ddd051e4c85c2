"""Builds csrc/cuda with g++ against cuda.h: as a library for the real bindings, or as a program under sanitizers."""

import hashlib
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

from flip.kernels.build import SOURCES
from flip.kernels.cuda import CudaKernels
from flip.kernels.ops import MATRIX_TYPES, TYPES
from flip.storage import cache_home

HERE = Path(__file__).parent
SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
_FLAGS = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none", "-Wno-unknown-pragmas"]
_SECONDS_A_CALL = 300


class Emulator:
    """A fault is the unit to build with it, a file of csrc/cuda, some text in that, and what to put in its place."""

    def __init__(self):
        self._folder = cache_home() / "kernels" / "emulated"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._scheduler = self._compile("scheduler.o", [HERE / "scheduler.cpp"], "-O2", "-c")

    def kernels(self, sanitizer=None, fault=None):
        units = {source.name: self._unit(source, sanitizer) for source in sorted((SOURCES / "cuda").glob("*.cu"))}
        if fault:
            unit, *change = fault
            # First, so that the linker takes its copy of any inline function.
            del units[unit]
            units = {unit: self._faulty_unit(unit, sanitizer, *change), **units}
        objects = [*units.values(), self._scheduler]
        if not sanitizer:
            return CudaKernels(self._compile("kernels.so", objects, "-shared"))
        return ServedKernels(self._compile("server", [HERE / "server.cpp", *objects], *SANITIZERS[sanitizer]))

    def _unit(self, source, sanitizer, sources=SOURCES):
        flags = ["-Og", *SANITIZERS[sanitizer]] if sanitizer else ["-O1"]
        return self._compile(f"{source.name}.o", [source], "-c", *flags, "-includecuda.h", "-xc++", sources=sources)

    def _faulty_unit(self, unit, sanitizer, name, old, new):
        with tempfile.TemporaryDirectory() as folder:
            sources = shutil.copytree(SOURCES, Path(folder, "csrc"))
            text = (sources / "cuda" / name).read_text()
            assert text.count(old) == 1, f"{name} no longer has one place for this fault"
            (sources / "cuda" / name).write_text(text.replace(old, new))
            return self._unit(sources / "cuda" / unit, sanitizer, sources)

    def _compile(self, name, inputs, *flags, sources=SOURCES):
        """What is built is kept, under a name that follows from the flags, the inputs and every header."""
        headers = [HERE / "cuda.h", *sorted(sources.glob("*.h")), *sorted(sources.glob("cuda/*.cuh"))]
        digest = hashlib.sha256(b"".join([repr((_FLAGS, flags)).encode(), *map(Path.read_bytes, headers + inputs)]))
        output = self._folder / f"{digest.hexdigest()[:16]}-{name}"
        if not output.exists():
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:  # another process may be building it too
                command = ["g++", *_FLAGS, f"-I{HERE}", f"-I{sources}", *flags, *inputs, "-o", Path(folder, name)]
                result = subprocess.run(command, capture_output=True, text=True, check=False)
                assert not result.returncode, result.stderr
                Path(folder, name).replace(output)
        return output


class Caught(Exception):
    """The program ended in mid-call. The message is what it wrote."""


class ServedKernels(CudaKernels):
    """The real bindings, with each call sent to server.cpp."""

    def __init__(self, program):
        self.device = torch.device("cpu")
        self._report = tempfile.TemporaryFile("w+")  # noqa: SIM115
        options = {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0", "TSAN_OPTIONS": "halt_on_error=1:symbolize=0"}
        self._server = subprocess.Popen(
            [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._report, env=os.environ | options
        )

    def close(self):
        self._server.kill()
        self._server.communicate()
        self._report.close()

    def _call(self, name, *arguments):
        buffers = []
        pairs = zip([*TYPES[name], "Tensor?"], [*arguments, None], strict=True)  # the last is the stream
        request = b"".join([f"{name}\n".encode(), *(_encode(*pair, buffers) for pair in pairs)])
        watchdog = threading.Timer(_SECONDS_A_CALL, self._server.kill)
        watchdog.start()
        try:
            self._server.stdin.write(request)
            self._server.stdin.flush()
            status = self._server.stdout.read(8)
        finally:
            watchdog.cancel()
        if not status:
            self._report.seek(0)
            raise Caught(self._report.read())
        assert status == bytes(8)
        for buffer in buffers:
            self._server.stdout.readinto(buffer)


def _encode(kind, value, buffers):
    """Adds to `buffers` the memory that the reply is to overwrite."""
    if kind in ("int", "float"):
        return struct.pack("q" if kind == "int" else "d", value)
    if kind in ("int[]", "float[]"):
        return _encode("Tensor", torch.tensor(value, dtype=torch.int64 if kind == "int[]" else torch.float64), buffers)
    if kind.endswith("[]"):
        each_kind = "Tensor" if kind == "Tensor[]" else "pointer"
        return struct.pack("q", len(value)) + b"".join(_encode(each_kind, each, buffers) for each in value)
    if value is None:
        return struct.pack("q", -1)
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    buffers.append(value.as_strided([span], [1]).view(torch.uint8).numpy())
    is_matrix = value.dim() == 2 and kind != "pointer"
    fields = struct.pack("4q", *value.shape, value.stride(0), MATRIX_TYPES[value.dtype]) if is_matrix else b""
    return struct.pack("q", buffers[-1].nbytes) + buffers[-1].tobytes() + fields
