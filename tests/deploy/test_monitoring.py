"""The server's log and its metrics."""

import http.client
import json
import os
import socket
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stepgate_common.errors import StepgateError
from stepgate_common.transport.address import Address, parse_address
from stepgate_server import logs
from stepgate_server.server import DebugServer, ServerSettings
from tests.support.processes import DEADLINE, eventually
from tests.support.raw_worker import RawWorker, hello

NAME = 'a"\n\x1b[2Jjob'


def scrape(address):
    connection = http.client.HTTPConnection("127.0.0.1", parse_address(address).port, DEADLINE)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    connection.close()
    assert "2Jjob" not in text
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {(each.name, *each.labels.values()): each.value for each in samples}


def test_a_lost_worker_is_in_the_log_and_the_metrics(lab, tmp_path):
    file = tmp_path / "server.log"
    server = lab.server("--metrics", "127.0.0.1:0", "--log-file", file)

    def logged(event):
        lines = file.read_text().split("\n")[:-1]
        return next((each for each in map(json.loads, lines) if each["event"] == event), None)

    first, second = (
        lab.own(RawWorker(server.address, hello(job=NAME, rank=rank, world_size=2, host="node7")))
        for rank in range(2)
    )
    first.next("directive")
    second.leave()

    lost = eventually(lambda: logged("lost"))
    assert (lost["job"], lost["rank"], lost["host"], lost["level"]) == (NAME, 1, "node7", "info")
    assert "\x1b" not in file.read_text() and server.stderr == ""
    metrics = scrape(logged("metrics")["address"])
    assert metrics["stepgate_workers", "lost"] == metrics["stepgate_workers", "running"] == 1
    assert metrics["stepgate_events_total", "lost"] == metrics["stepgate_jobs", "running"] == 1


def test_a_log_that_nobody_reads_drops_lines_and_says_how_many(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDWR)) as reader, logs.server_log(str(pipe), to_stderr=False):
        for _ in range(3 * logs.MAX_WAITING_LINES):
            logs.log_event("filler", text="x" * 1000)
        for _ in range(logs.MAX_WAITING_LINES // 2):
            reader.readline()
        logs.log_event("last")
        dropped = 0
        for entry in map(json.loads, reader):
            dropped += entry.get("dropped", 0)
            if entry["event"] == "last":
                break
    assert dropped > logs.MAX_WAITING_LINES


def test_metrics_that_cannot_be_served_stop_the_start_with_advice(lab, monkeypatch):
    taken = lab.own(socket.create_server(("127.0.0.1", 0)))
    settings = ServerSettings(Address("127.0.0.1", 0), metrics=Address(*taken.getsockname()))
    with pytest.raises(StepgateError, match="another --metrics"), DebugServer(settings):
        pass
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(StepgateError, match=r"\.\[metrics\]"), DebugServer(settings):
        pass
