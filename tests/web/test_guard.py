"""Who may open the page, and what `stepgate web` says when it cannot start."""

import http.client
import re
import socket
import sys

import psutil
import pytest

from tests.support.processes import DEADLINE, STEPGATE, Lab
from tests.web.view import View

SOCKET = "/_nicegui_ws/socket.io/?EIO=4&transport="
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@pytest.fixture(scope="module")
def served():
    lab = Lab()
    try:
        server = lab.server()
        yield server, lab.own(View(server.address))
    finally:
        lab.close()


@pytest.fixture
def view(served):
    return served[1]


def get(view, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", view.port, timeout=DEADLINE)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode(errors="replace")
        return response
    finally:
        connection.close()


def test_the_printed_address_opens_a_page_that_loads_nothing_from_elsewhere(view):
    page = get(view, f"/{view.token}/")
    assert page.status == 200 and "<title>Stepgate</title>" in page.text
    assert "Set-Cookie" not in page.headers  # A browser would send it to every port of the host.
    assert page.headers["Content-Security-Policy"].startswith("default-src 'self'")
    assert page.headers["Referrer-Policy"] == "same-origin"
    sources = re.findall(r'(?:src|href)="([^"]*)"', page.text)
    assert sources and all(re.match("/[^/]|data:", source) for source in sources)
    script = next(source for source in sources if source.endswith(".js"))
    assert get(view, script.replace(f"/{view.token}", "")).status == 401
    assert get(view, script).status == 200


@pytest.mark.parametrize("path", ["/", "//", "/wrong/", "/%C3%A9%FF/", "/docs", SOCKET + "polling"])
def test_no_token_is_401(view, path):
    refusal = get(view, path)
    assert refusal.status == 401 and "with its token" in refusal.text


def test_the_websocket_needs_the_token_and_the_pages_own_origin(view):
    path, own = SOCKET + "websocket", f"http://127.0.0.1:{view.port}"
    assert get(view, path, **UPGRADE, Origin=own).status == 401
    assert get(view, f"/x{path}", **UPGRADE, Origin=own).status == 401
    assert get(view, f"/{view.token}{path}", **UPGRADE, Origin="null").status == 403
    assert get(view, f"/{view.token}{path}", **UPGRADE, Origin=own).status == 101


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LocalHost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
    ],
)
def test_host_and_origin_are_checked_even_with_the_token(view, headers, status):
    assert get(view, f"/{view.token}/", **headers).status == status


def test_it_listens_on_loopback_alone(view):

    sockets = psutil.Process(view.popen.pid).net_connections()
    listening = [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", view.port)]


def test_a_start_that_fails_says_what_to_do(lab, served, tmp_path):
    server, view = served
    without = "import sys; sys.modules['nicegui'] = None; import stepgate_client.cli as c; c.main()"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        failures = {
            "pip install '.[web]'": lab.start(sys.executable, "-c", without, "web"),
            "No Stepgate server": lab.start(
                STEPGATE, "web", f"127.0.0.1:{closed.getsockname()[1]}"
            ),
            "recording": lab.start(STEPGATE, "web", tmp_path),
            "another --port": lab.start(STEPGATE, "web", server.address, "--port", view.port),
        }
        for advice, process in failures.items():
            assert process.wait() == 1
            assert advice in process.stderr and "Traceback" not in process.stderr
