"""`diff` and `stacks`, and a hang as a console meets it."""

import asyncio
import json
import threading

import numpy as np
import pytest

from stepgate_client import CommandError
from stepgate_common.frame import Node, Output, Role, RunInfo
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.tensors.stats import summarise
from stepgate_protos.v1 import worker_pb2 as pb
from stepgate_protos.v1.console_pb2 import ExecuteRequest
from stepgate_protos.v1.inspect_pb2 import Answer, StatsList
from stepgate_server.commands import execute
from stepgate_server.core.hub import Hub
from stepgate_server.rules.diagnosis import Diagnoser
from tests.rules.scene import HANG_SECONDS, Port
from tests.support.processes import DEADLINE, eventually
from tests.support.toy import ToyJob


def same_but(odd):
    return lambda rank, step: np.array([2.0, 3.0 + step + (rank == odd)])


def test_diff_names_the_odd_one_out(lab, address, console):
    lab.own(ToyJob(address, ranks=3, batch=same_but(1)))
    console("wait")
    console("step 2")
    assert console("diff w")["diff"] == {"tensor": "w:0", "same": True, "odd_ranks": []}
    result = console("diff x")
    assert result["diff"]["odd_ranks"] == [1]
    assert [group["ranks"] for group in result["groups"]] == [[1], [0, 2]]
    assert "Rank 1 is the odd one out" in repr(result)
    with pytest.raises(CommandError, match="No op or tensor is named"):
        console("diff nothing")


def test_diff_and_stacks_with_a_blocked_rank(lab, address, console):
    lab.own(ToyJob(address, ranks=3, batch=lambda rank, step: np.array([2.0, 9.0 if rank else 3])))
    console("wait")
    console("break x if max > 5")
    assert console("continue")["stop"]["workers"] == {"held": 2, "blocked": 1}
    result = console("diff x")
    assert [group["ranks"] for group in result["groups"]] == [[1, 2]]
    assert result["left_out"] == "Left out rank 0: it waits in all_reduce for ranks 1-2"
    heads = [row for row in console("stacks")["stacks"] if not row["depth"]]
    assert [(row["ranks"], row["inside"]) for row in heads] == [([0], True), ([1, 2], False)]


def test_a_hang_stops_a_move_and_stacks_show_it(lab, address, console):
    stuck = threading.Event()

    def batch(rank, step):
        if (rank, step) == (1, 3):
            stuck.wait(DEADLINE)
        return np.array([2.0 + rank, 3.0 + step])

    job = lab.own(ToyJob(address, ranks=3, steps=6, batch=batch))
    try:
        console("wait")
        result = console("continue")
        [finding] = result["findings"]
        assert (result["stop"]["state"], result["stop"]["rank"]) == ("hung", 1)
        assert (finding["kind"], finding["rank"], finding["step"]) == ("hang", 1, 3)
        assert finding["source"] == "stuck.wait(DEADLINE)"
        first = console("stacks")["stacks"][0]
        assert (first["ranks"], first["bad"], first["collective"]) == ([1], True, "all_reduce")
        assert {"name": "step", "value": "3"} in console("stacks --rank 1 --locals 0")["locals"]
        for frame in ("30", "99999999999", "x"):
            with pytest.raises(CommandError, match=r"frame|whole number"):
                console(f"stacks --locals {frame}")
    finally:
        stuck.set()
    job.finish()
    eventually(lambda: console("jobs")["jobs"][0]["state"] == "ended")
    assert console("findings")["findings"] == []


def test_stacks_of_a_running_job(lab, address, console):
    lab.own(ToyJob(address, ranks=2))
    console("wait")
    console("continue -b")
    rows = console("stacks")["stacks"]
    assert sorted(rank for row in rows for rank in row.get("ranks", ())) == [0, 1]


def test_stacks_marks_no_rank_in_a_hang_that_blames_none(scene):
    job = scene(2)
    job.train(3)
    job.enter([0, 1])
    job.wait(4 * HANG_SECONDS)
    assert job.verdict() == [("hang", None, 3)]

    async def ask():
        hub = Hub(Diagnoser())
        hub.jobs["job"] = job.job
        return await execute(hub, ExecuteRequest(line="stacks"))

    rows = json.loads(asyncio.run(ask()).blocks[0].json)
    assert rows[0]["ranks"] == [0, 1] and not rows[0]["bad"]


class HeldPort(Port):
    def __init__(self, value):
        super().__init__()
        self.value = np.array([value], float)

    async def ask(self, query):
        if query.HasField("graph"):
            node = Node("w", "Variable", Role.VARIABLE, outputs=[Output("w", "float64", (1,))])
            return Answer(graph=NodeIndex([node], RunInfo()).to_proto())
        if query.HasField("stats"):
            return Answer(stats=StatsList(tensors=[summarise("w", self.value, fingerprint=True)]))
        return await super().ask(query)


@pytest.mark.parametrize(
    ("line", "value", "words", "most_rows"),
    [
        ("diff w", lambda rank: rank == 617, "Rank 617 is the odd one out", 2),
        ("diff w", lambda rank: rank, "1,000 values on 1,000 ranks", 12),
        ("stacks", lambda rank: 0, "ranks 0-999", 2),
    ],
)
def test_a_thousand_ranks_fit_a_screen(line, value, words, most_rows):
    async def ask():
        hub = Hub(Diagnoser())
        for rank in range(1000):
            hello = pb.Hello(incarnation=str(rank), job="job", rank=rank, world_size=1000)
            hello.starting, hello.offers[:] = True, ["stacks"]
            job, worker = hub.join(pb.LinkRequest(hello=hello), HeldPort(value(rank)))
            stop = pb.Stop(number=1, place=pb.PLACE_GATE, reason=pb.REASON_GATE)
            worker.receive(pb.LinkRequest(status=pb.Status(seq=10**6, stop=stop)))
        hub.update(job)
        return await execute(hub, ExecuteRequest(line=line))

    response = asyncio.run(ask())
    assert not response.error
    listing = response.blocks[0]
    assert words in listing.title + listing.json
    assert listing.json.count('"bad"') <= most_rows
