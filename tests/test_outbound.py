import subprocess
import sys

RUN_WITH_NO_NETWORK = """
import os, sys

def forbid(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print(event, arguments, file=sys.stderr, flush=True)
        os._exit(3)

sys.addaudithook(forbid)
import flip
flip.simulate(flip.RunConfig(model=sys.argv[1], max_examples=40, rounds=1))
from flwr.supercore import telemetry
assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
"""


def test_a_run_opens_no_connection(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delenv("FLWR_TELEMETRY_ENABLED")
    result = subprocess.run(
        [sys.executable, "-c", RUN_WITH_NO_NETWORK, checkpoint], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
