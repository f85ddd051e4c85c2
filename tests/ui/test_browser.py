"""The panel in a real browser, served as a user would serve it."""

import json
import os
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from flip.federation.launcher import Launch
from flip.runs.index import known_runs
from tests.processes import free_port, serving

pytestmark = pytest.mark.usefixtures("own_state")

ROOT = Path(__file__).parents[2]
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the path")
    expect.set_options(timeout=180_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(180_000)
        yield page


def test_a_practitioner_plans_launches_reloads_and_takes_the_report(page, checkpoint, tmp_path):
    port, hosts = free_port(), set()
    dashboard = ["flip", "dashboard", "--port", port, "--runs", tmp_path / "runs"]
    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))

    def answer(label, text, shown):
        box = page.locator(f'input[aria-label^="{label}"]').last
        box.fill(text)
        box.press("Enter")
        expect(page.locator("code", has_text=shown)).to_be_visible()

    try:
        with serving(port, [sys.executable, "-m", *dashboard]):
            page.goto(f"http://127.0.0.1:{port}")
            answer("Model", str(checkpoint), "--model")
            answer("Epsilon", "2.5", "--epsilon 2.5")
            answer("Batch size", "40", "--batch-size 40")
            page.get_by_test_id("stRadio").get_by_text("FSRDP", exact=True).click()
            expect(page.locator("code", has_text="--accountant fsrdp")).to_be_visible()
            assert not (tmp_path / "runs").exists()

            page.get_by_role("button", name="Launch").dblclick()
            expect(page.get_by_text("Running", exact=True)).to_be_visible()
            page.reload()
            [folder] = known_runs(tmp_path / "runs")
            assert folder.is_busy()
            expect(page.get_by_text("Rounds finished")).to_be_visible()
        with serving(port, [sys.executable, "-m", *dashboard]):  # a restarted dashboard does not touch the run either
            page.reload()
            expect(page.get_by_text("Completed", exact=True)).to_be_visible()
            page.get_by_text("Read the privacy report").click()
            with page.expect_download() as download:
                page.get_by_role("button", name="Download as JSON").click()
            report = json.loads(Path(download.value.path()).read_text())
    finally:
        for folder in known_runs(tmp_path / "runs"):
            Launch(folder.path).stop()

    assert (report["status"], report["accountant"], report["sampler"]) == ("completed", "fsrdp", "fixed")
    assert 2.49 < report["epsilon"] <= 2.5
    assert {client["plan"]["batch_size"] for client in report["clients"]} == {40}
    assert len(list((tmp_path / "state" / "launches").iterdir())) == 1
    assert hosts <= {"127.0.0.1", None}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "command",
    [["flip", "dashboard", "--port"], ["streamlit", "run", "flip/ui", "--server.port"]],
    ids=["flip", "streamlit"],
)
def test_the_panel_listens_on_loopback_alone(command):
    port = free_port()
    with serving(port, [sys.executable, "-m", *command, port], cwd=ROOT):
        tables = [path.read_text() for path in map(Path, ["/proc/net/tcp", "/proc/net/tcp6"]) if path.exists()]
    sockets = [line.split() for table in tables for line in table.splitlines()]
    listening = {each[1] for each in sockets if each[3] == "0A" and each[1].endswith(f":{port:04X}")}
    assert listening == {f"0100007F:{port:04X}"}


def test_a_foreign_origin_is_refused_without_looking_up_addresses(monkeypatch):
    from streamlit import net_util
    from streamlit.web.server.server_util import is_url_from_allowed_origins

    from flip.ui.isolation import forbid_address_lookups

    looked_up = []
    for name in ("get_internal_ip", "get_external_ip"):
        monkeypatch.setattr(net_util, name, lambda: looked_up.append(True))
    assert not is_url_from_allowed_origins("http://elsewhere.example")
    assert looked_up  # or Streamlit no longer goes through these functions, and the guard is out of date
    looked_up.clear()
    forbid_address_lookups()
    assert not is_url_from_allowed_origins("http://elsewhere.example")
    assert not looked_up
