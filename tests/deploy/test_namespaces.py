"""A whole session across network namespaces, under mutual TLS and tokens.

The server's namespace has one cable to each of the others. They have no route to one another,
nor to the machine that runs the test.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from stepgate_server.security.tokens import make_token_files
from tests.support.certificates import Authority
from tests.support.processes import DEADLINE, ROOT, eventually

SERVER_IP, PORT = "10.77.0.1", 6064
WORKERS = 2


class Namespace:
    """It has no name, and lasts as long as the process that holds it."""

    def __init__(self, lab):
        self._lab = lab
        holder = lab.start(
            "unshare", "--net", "sh", "-c", "echo in; exec cat", stdin=subprocess.PIPE
        )
        lab.own(holder.popen.stdin)
        eventually(lambda: holder.stdout)
        self.pid = holder.popen.pid
        self.ip("link set lo up")

    def start(self, *command, env=None):
        return self._lab.start("nsenter", "--target", self.pid, "--net", *command, env=env)

    def ip(self, *lines):
        for line in lines:
            self.start("ip", *line.split()).finish()

    def plug(self, other, number):
        address = f"10.77.0.{number + 2}"
        self.ip(
            f"link add to{number} type veth peer name wire netns {other.pid}",
            f"address add {SERVER_IP} peer {address} dev to{number}",
            f"link set to{number} up",
        )
        other.ip(f"address add {address} peer {SERVER_IP} dev wire", "link set wire up")

    def listening_ports(self):
        tables = self.start("sh", "-c", "cat /proc/self/net/tcp*").finish().splitlines()
        rows = [line.split() for line in tables]
        return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}


@pytest.fixture(autouse=True)
def the_right_to_make_them():
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")
    trial = ["unshare", "--net", "ip", "link", "add", "type", "veth"]
    if refusal := subprocess.run(trial, capture_output=True, text=True, timeout=DEADLINE).stderr:
        pytest.skip(f"cannot make a network namespace with a veth pair: {refusal.strip()}")


def test_a_whole_session_goes_through_the_servers_one_port(lab, tmp_path):
    hub, desk, *nodes = (Namespace(lab) for _ in range(2 + WORKERS))
    for number, other in enumerate([desk, *nodes]):
        hub.plug(other, number)
    authority, address = Authority(tmp_path / "authority"), f"{SERVER_IP}:{PORT}"
    serving = authority.issue(SERVER_IP) | {"STEPGATE_TLS_CLIENT_CA": authority.file}
    serving["XDG_CONFIG_HOME"] = tmp_path
    server = hub.start("stepgate", "serve", "--listen", f"0.0.0.0:{PORT}", env=serving)
    eventually(lambda: "A token is required" in server.stdout or server.popen.poll())
    tokens = make_token_files(str(tmp_path / "stepgate"))

    def member(token_file, **more):
        return (
            authority.trusted
            | authority.issue("member")
            | {"STEPGATE_TOKEN_FILE": token_file}
            | more
        )

    def console(*lines, token_file=tokens.console):
        words = [word for line in lines for word in ("-c", line)]
        return desk.start("stepgate", "attach", address, "--json", *words, env=member(token_file))

    job = {"STEPGATE_JOB": "far", "STEPGATE_WORLD_SIZE": WORKERS, "STEPGATE_ADDRESS": address}
    script = [sys.executable, ROOT / "examples" / "linear.py"]
    workers = [
        node.start(*script, env=member(tokens.worker, STEPGATE_RANK=rank, **job))
        for rank, node in enumerate(nodes)
    ]

    saved = tmp_path / "weights.npy"
    said = console("wait", "step 5", f"pt weights -w {saved}", "workers").finish()

    rows = json.loads(said.splitlines()[-1])["workers"]
    assert [(row["state"], row["step"]) for row in rows] == [("held", 5)] * WORKERS
    assert np.load(saved).shape == (2, 1) and np.load(saved).all()
    assert hub.listening_ports() == {PORT}
    assert [node.listening_ports() for node in nodes] == [set()] * WORKERS
    refused = console("detach", token_file=tokens.worker)
    assert refused.wait() == 1 and "worker's token" in refused.stderr + refused.stdout
    assert json.loads(console("continue").finish())["stop"]["reason"] == "finished"
    assert all("Learned" in worker.finish() for worker in workers)
