"""Running flip as a user does, in a process and perhaps a namespace of its own."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

FLIP = [sys.executable, "-m", "flip"]
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def require(wrapper):
    if subprocess.run(["env", *wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip, mount and the right to make a namespace")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(port, command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as server:
        try:
            while True:
                assert server.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield
        finally:
            server.terminate()
