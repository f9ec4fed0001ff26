import pytest

from tests.web.view import Tab, View, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_tab(lab, browser):
    tabs = []

    def open_tab(target, *arguments, **popen):
        tabs.append(Tab(browser, lab.own(View(target, *arguments, **popen))))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.close()
