"""The page in Chromium, on a job of 1,000 simulated ranks."""

import resource

import pytest

from benchmarks import crowd

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_a_thousand_ranks_are_drawn_chosen_and_stepped(lab, open_tab):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    server = lab.server()
    console = lab.console(server)
    crowd.start(lab, "crowd", server.address, 1000)
    console("wait")
    console("step 3")
    tab = open_tab(server.address)
    tab.see(".ranks .aside", "1,000 held")
    assert tab.page.locator(".squares i").count() == 1000
    tab.see(".curves .legend", "median")
    tab.see(".squares i[data-pick='617']").click()
    tab.see(".where", "rank 617 ")
    tab.press("Step")
    tab.see(".where", "step 4 ")
    tab.see(".ranks .aside", "1,000 held")
