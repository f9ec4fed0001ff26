"""The typed calls, and the port file, on a real server."""

from contextlib import closing

import pytest

from stepgate_client import CommandError
from stepgate_client.api.connection import Connection
from stepgate_common.transport.address import Address
from stepgate_protos.v1 import jobs_pb2 as pb
from stepgate_server.server import DebugServer, ServerSettings
from stepgate_server.services import job_service
from tests.support.processes import ROOT, STEPGATE, eventually

LINEAR = ROOT / "examples" / "linear.py"


def test_the_port_file_stands_for_as_long_as_the_server(lab, tmp_path):
    file = tmp_path / "a port"
    file.write_text("1\n")
    server = lab.server("--port-file", file)
    assert file.read_text() == f"{server.address.rpartition(':')[2]}\n"
    server.popen.terminate()
    server.wait()
    assert not file.exists()


def test_a_port_file_that_cannot_be_written_is_refused(lab, tmp_path):
    where = tmp_path / "missing" / "port"
    server = lab.start(STEPGATE, "serve", "--listen", "127.0.0.1:0", "--port-file", where)
    assert server.wait() != 0
    assert "Cannot write" in server.stderr and "Traceback" not in server.stderr


def test_jobs_are_listed_in_pages_and_moved_by_name(lab, monkeypatch):
    monkeypatch.setattr(job_service, "PAGE_BYTES", 1)
    names = ['it\'s "quoted"', "2"]
    with (
        DebugServer(ServerSettings(Address("127.0.0.1", 0))) as server,
        closing(Connection(str(server.address))) as connection,
    ):
        jobs, processes = connection.jobs, []
        for count, name in enumerate(names, 1):
            processes.append(
                lab.python(LINEAR, "--debugger", server.address, env={"STEPGATE_JOB": name})
            )
            eventually(lambda: [j.state for j in jobs.all()] == [pb.JOB_STATE_HELD] * count)  # noqa: B023
        assert [job.name for job in jobs.all()] == names
        assert [worker.pid for worker in jobs.workers("2")] == [processes[1].popen.pid]
        assert {"hang", "lost_worker", "exception"} == {k.name for k in jobs.kinds() if k.breakdown}
        with pytest.raises(CommandError, match="No job is named"):
            jobs.findings("3")
        jobs.abort(names[0])
        jobs.detach(names[1])
        assert [process.wait() for process in processes] == [1, 0]
        assert jobs.findings(names[1]) == []
