"""Builds csrc/cuda with g++ against cuda.h: as a library for the real bindings, or as a program under sanitizers."""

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
from flip.kernels.ops import MATRIX_TYPES

HERE = Path(__file__).parent
SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
_FLAGS = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none", "-Wno-unknown-pragmas"]
_SECONDS_A_CALL = 300


class Emulator:
    """A fault is the unit to build with it, a file of csrc/cuda, some text in that, and what to put in its place."""

    def __init__(self, folder):
        self._folder = folder
        self._scheduler = self._compile("scheduler.o", "-O2", "-c", HERE / "scheduler.cpp")
        self._objects = {}

    def kernels(self, sanitizer=None, fault=None):
        flags = SANITIZERS[sanitizer] if sanitizer else []
        units = [self._unit(source.name, sanitizer) for source in sorted((SOURCES / "cuda").glob("*.cu"))]
        if fault:
            unit, *change = fault
            # First, so that the linker takes its copy of any inline function.
            units = [self._unit(unit, sanitizer, tuple(change)), *(each for each in units if unit not in each.name)]
        if not sanitizer:
            return CudaKernels(self._compile("kernels.so", "-shared", *units, self._scheduler))
        return ServedKernels(
            self._compile("server", *flags, f"-I{SOURCES}", HERE / "server.cpp", *units, self._scheduler)
        )

    def _unit(self, unit, sanitizer, change=None):
        if (key := (unit, sanitizer, change)) not in self._objects:
            sources = self._changed_sources(*change) if change else SOURCES
            flags = ["-Og", *SANITIZERS[sanitizer]] if sanitizer else ["-O1"]
            source = ["-include", HERE / "cuda.h", "-x", "c++", sources / "cuda" / unit]
            self._objects[key] = self._compile(f"{unit}.o", "-c", *flags, *source)
        return self._objects[key]

    def _changed_sources(self, name, old, new):
        sources = shutil.copytree(SOURCES, Path(tempfile.mkdtemp(dir=self._folder), "csrc"))
        text = (sources / "cuda" / name).read_text()
        assert text.count(old) == 1, f"{name} no longer has one place for this fault"
        (sources / "cuda" / name).write_text(text.replace(old, new))
        return sources

    def _compile(self, name, *arguments):
        output = Path(tempfile.mkdtemp(dir=self._folder), name)
        result = subprocess.run(["g++", *_FLAGS, *arguments, "-o", output], capture_output=True, text=True, check=False)
        assert not result.returncode, result.stderr
        return output


class Caught(Exception):
    """The program ended in mid-call. The message is what it wrote."""


class ServedKernels(CudaKernels):
    """The real bindings, with each call sent to server.cpp."""

    def __init__(self, program):
        self.device = torch.device("cpu")
        self._report = program.with_name("report")
        options = {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0", "TSAN_OPTIONS": "halt_on_error=1:symbolize=0"}
        with self._report.open("w") as report:
            self._server = subprocess.Popen(
                [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=report, env=os.environ | options
            )

    def close(self):
        self._server.kill()
        self._server.communicate()

    def _call(self, name, *arguments):
        buffers = [_bytes_of(each) for each in arguments if isinstance(each, torch.Tensor)]
        watchdog = threading.Timer(_SECONDS_A_CALL, self._server.kill)
        watchdog.start()
        try:
            self._server.stdin.write(b"".join([f"{name}\n".encode(), *map(_encode, (*arguments, None))]))
            self._server.stdin.flush()
            status = self._server.stdout.read(8)
        finally:
            watchdog.cancel()
        if not status:
            raise Caught(self._report.read_text())
        assert status == bytes(8)
        for buffer in buffers:
            self._server.stdout.readinto(buffer)


def _bytes_of(tensor):
    return tensor.view(-1).view(torch.uint8).numpy()


def _encode(value):
    if not isinstance(value, torch.Tensor):
        return struct.pack("d" if isinstance(value, float) else "q", -1 if value is None else value)
    shape = struct.pack("3q", *value.shape, MATRIX_TYPES[value.dtype]) if value.dim() == 2 else b""
    return struct.pack("q", value.nbytes) + _bytes_of(value).tobytes() + shape
