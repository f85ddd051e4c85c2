import pytest

import flip
from tests.ui.test_pages import button, open_page, run, texts

pytestmark = pytest.mark.usefixtures("own_state")


def test_the_report_page_runs_an_audit_and_shows_it(settings):
    flip.simulate(flip.RunConfig(**settings | {"clients": 1, "rounds": 1, "batch_size": 150, "epsilon": 1}))
    page = run(button(open_page("report"), "Audit this run's settings").click())
    assert "Audit: No violation found" in texts(page.info)
