"""Reading a 256 MiB tensor at a console, over both hops."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import bare, crowd
from benchmarks.figures import Figure, interleave, ratio, timed
from benchmarks.footprint import megabytes
from stepgate_common.transport.address import parse_address
from stepgate_common.transport.channels import open_channel
from tests.support.processes import Lab
from tests.support.toy import ToyJob

SIZE = 2**28
ROUNDS = 7


def measure(lab: Lab, rounds: int) -> Iterator[Figure]:
    server = lab.server()
    reader, other = lab.console(server), lab.console(server)
    crowd.start(lab, "large", server.address, 1, SIZE // 8)
    reader("wait")
    channel = lab.own(open_channel(parse_address(bare.start(lab))))
    before = megabytes(server.popen.pid)
    contenders = {
        "bare": lambda: timed(lambda: bare.download(channel, SIZE)),
        "ours": lambda: timed(lambda: reader.tensor("w")),
    }
    times = interleave(contenders, ROUNDS)
    name = "**a 256 MiB tensor**: speed over that of one bare stream"
    yield ratio(name, times["bare"], times["ours"], least=0.4)
    yield Figure("floor: the bare stream", SIZE / 1e6 / statistics.median(times["bare"]), " MB/s")

    lab.own(ToyJob(server.address))
    while len(other("jobs")["jobs"]) < 2:
        time.sleep(0.1)
    other("focus toy")
    pauses, peak = [], before
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: [reader.tensor("w").size for _ in range(3)])
        while not reading.done():
            other("continue -b")
            pauses.append(1000 * timed(lambda: other("pause")))
            peak = max(peak, megabytes(server.popen.pid))
        reading.result()
    yield Figure("the server's growth, at its peak", peak - before, " MB")
    yield Figure("`pause` of another job meanwhile", statistics.median(pauses), " ms")
