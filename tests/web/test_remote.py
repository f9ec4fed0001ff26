"""The page as it is used on a cluster: a token, TLS, and a forwarded port."""

import socket
import socketserver
import threading
from contextlib import suppress

import pytest

from stepgate_common.transport.access import new_token
from tests.script.conftest import command
from tests.support.certificates import Authority
from tests.support.processes import STEPGATE
from tests.web.view import Tab, View

pytestmark = pytest.mark.browser


class Forwarder(socketserver.ThreadingTCPServer):
    """Passes the bytes of a port of its own to another, as `ssh -L` does."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self._target, self.port = ("127.0.0.1", port), self.server_address[1]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, near, _):
        with socket.create_connection(self._target) as far:
            threading.Thread(target=self._copy, args=[near, far], daemon=True).start()
            self._copy(far, near)

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def end(self):
        self.shutdown()
        self.server_close()


def test_anothers_python_and_rewind_and_then_a_live_hang(lab, browser, tmp_path):
    authority, token = Authority(tmp_path / "tls"), tmp_path / "token"
    token.touch(0o600)
    token.write_text(new_token())
    known = {"STEPGATE_TOKEN_FILE": token}
    options = "--hang-after", "2", "--keep-weights", "1"
    server = lab.server(*options, env=known | authority.issue("127.0.0.1"))
    known |= authority.trusted
    run = STEPGATE, "run", "--debugger", server.address, "--", *command("hangs", ranks=2)
    lab.start(*run, env=known | {"STEPGATE_ALLOW_PYTHON": 1})
    view = lab.own(View(server.address, "--token-file", token, "--tls-ca", authority.file))
    tab = Tab(browser, view, lab.own(Forwarder(view.port)).port)

    def elsewhere(line):
        lab.start(STEPGATE, "attach", server.address, "-c", line, env=known).finish()

    tab.see(".ranks .aside", "2 held")
    tab.enter("step 2")
    tab.see(".where", "step 2 ")
    for name in ("last/", "last.bias/", "last.bias"):
        tab.see(f".op[data-pick='{name}']").click()
    tab.see(".subject", "last.bias")
    elsewhere("py --all net.last.bias.data.fill_(77)")
    tab.see(".tensor .scalar", "77")
    elsewhere("rewind step 1")
    tab.page.locator(".tensor .scalar", has_text="77").wait_for(state="detached")

    tab.press("Continue")
    tab.see(".position .state", "hung")
    tab.see(".line.guilty", "threading.Event().wait()")
    tab.see(".ranks tr[data-pick='1']").click()
    tab.see(".call.chosen", "main")
    tab.see(".variable", "scale")
    tab.close()
