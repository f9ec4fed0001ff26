"""Four trainee processes, as the fault suite commands them."""

import json
import os
import signal
import socket
import threading
from pathlib import Path

from tests.faults.trial import LEASE_SECONDS
from tests.support.processes import DEADLINE, Lab

RANKS = 4
TRAINEE = Path(__file__).with_name("graph_trainee.py")


class Rank:
    def __init__(self, connection):
        self._connection, lines = connection, connection.makefile()
        hello = json.loads(lines.readline())
        self.number, self.pid = hello["rank"], hello["pid"]
        self.replies, self.gone = {}, False
        threading.Thread(target=self._listen, args=[lines], daemon=True).start()

    def order(self, **order):
        self._connection.sendall(f"{json.dumps(order)}\n".encode())

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    def close(self):
        self._connection.close()

    def _listen(self, lines):
        try:
            for line in lines:
                self.replies |= json.loads(line)
        except OSError:
            pass
        self.gone = True
        lines.close()


class Crew:
    """With `mpi` the ranks all-reduce at each step, and mpiexec ends them all when one dies.

    Without it each trains alone, so that one can be killed and started again.
    """

    def __init__(self, *, mpi):
        self.ranks, self._lab, self._processes = {}, Lab(), []
        self._listener = self._lab.own(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(DEADLINE)
        if mpi:
            self._start(ranks=RANKS)
        else:
            for number in range(RANKS):
                self._start_alone(number)
        for _ in range(RANKS):
            self._greet()

    @property
    def stderr(self):
        return "".join(process.stderr for process in self._processes)

    def restart(self, number):
        self._start_alone(number)
        return self._greet()

    def close(self):
        self._lab.close()

    def _start_alone(self, number):
        self._start(STEPGATE_RANK=number, STEPGATE_WORLD_SIZE=RANKS)

    def _start(self, ranks=1, **env):
        env["STEPGATE_LEASE_SECONDS"] = LEASE_SECONDS
        port = self._listener.getsockname()[1]
        self._processes.append(self._lab.python(TRAINEE, port, ranks=ranks, env=env))

    def _greet(self):
        rank = self._lab.own(Rank(self._listener.accept()[0]))
        self.ranks[rank.number] = rank
        return rank
