"""TLS and mutual TLS: every mismatch is refused with its cause, and none is let through."""

import json
from datetime import datetime, timezone

import pytest

from stepgate_client import Client, ServerError
from stepgate_common.transport.access import AccessError, Credentials, find_tls
from stepgate_common.transport.address import Address
from stepgate_server.server import DebugServer, ServerSettings
from tests.client.programs import STEPGATE, Terminal
from tests.support.certificates import Authority
from tests.support.processes import ROOT

LINEAR = ROOT / "examples" / "linear.py"


def flags(identity):
    return ["--tls-cert", identity["STEPGATE_TLS_CERT"], "--tls-key", identity["STEPGATE_TLS_KEY"]]


def test_a_session_under_mutual_tls_beside_a_worker_that_is_refused(lab, authority, tmp_path):
    server = lab.server(*flags(authority.issue("127.0.0.1")), "--tls-client-ca", authority.file)
    script = [LINEAR, "--debugger", server.address]
    refused = lab.python(*script, env=Authority(tmp_path / "other").trusted)
    job = lab.python(*script, env=authority.trusted | authority.issue("worker"))
    mine = ["--tls-ca", authority.file, *flags(authority.issue("console"))]

    commands = ["--json", "-c", "wait", "-c", "step 3", "-c", "detach"]
    said = lab.start("stepgate", "attach", server.address, *mine, *commands).finish()

    assert json.loads(said.splitlines()[1])["stop"]["step"] == 3
    assert job.finish() == refused.finish()
    (warning,) = refused.stderr.splitlines()
    assert "not signed by the authority in STEPGATE_TLS_CA" in warning
    log = [json.loads(line) for line in server.stderr.splitlines()]
    assert log[0]["tls"] == "mutual TLS"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("plain console", "If it uses TLS, set STEPGATE_TLS_CA"),
        ("plain server", "does not use TLS"),
        ("other authority", "not signed by"),
        ("expired", "has expired"),
        ("other name", "not for 127.0.0.1"),
        ("no client certificate", "mutual TLS"),
        ("foreign client certificate", "mutual TLS"),
    ],
)
def test_a_mismatch_is_refused_with_its_cause(authority, tmp_path, monkeypatch, case, words):
    other = Authority(tmp_path / "other")
    dates = {"not_after": datetime(2001, 1, 1, tzinfo=timezone.utc)} if case == "expired" else {}
    identity = authority.issue("elsewhere" if case == "other name" else "127.0.0.1", **dates)
    client_ca = authority.file if "client" in case else None
    tls = None if case == "plain server" else find_tls(client_ca, *identity.values(), serving=True)
    settings = {
        "plain console": {},
        "other authority": other.trusted,
        "foreign client certificate": authority.trusted | other.issue("console"),
    }.get(case, authority.trusted)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    serving = DebugServer(ServerSettings(Address("127.0.0.1", 0), credentials=Credentials(tls=tls)))
    with serving as server, pytest.raises(ServerError, match=words):
        Client(str(server.address))


def test_half_a_set_up_is_an_error_and_never_plain_text(authority):
    certificate, key = authority.issue("a").values()
    _, other_key = authority.issue("b").values()
    for files, words in [
        ((None, certificate, None), "both a certificate and its key"),
        ((authority.file, None, None), "both a certificate and its key"),
        ((None, certificate, other_key), "not a certificate and its key"),
        ((None, key, certificate), "not a certificate and its key"),
        ((key, certificate, key), "holds no PEM certificate"),
        ((None, "/no/such.pem", key), "No such file"),
        ((None, "", ""), "Cannot read"),
        ((None, certificate, "-----BEGIN PRIVATE KEY-----"), "not its contents"),
    ]:
        with pytest.raises(AccessError, match=words):
            find_tls(*files, serving=True)


def test_the_servers_own_console_works_under_mutual_tls_and_stays_tidy(authority):
    settings = authority.issue("a.name") | {"STEPGATE_TLS_CLIENT_CA": authority.file}
    command = [*STEPGATE, "serve", "--listen", "127.0.0.1:0", "--require-token"]
    with Terminal(*command, **settings) as terminal:
        terminal.prompts()
        before = terminal.history
        with pytest.raises(ServerError, match="TLS"):
            Client(before.split("listening on ")[1].split()[0])
        terminal.enter("jobs")
        terminal.shows("No job has joined")
        terminal.prompts()
        since = " ".join(terminal.history.removeprefix(before).split())
        assert since == "stepgate> jobs No job has joined yet."
