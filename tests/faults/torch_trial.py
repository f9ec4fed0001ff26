"""Trials on an unchanged PyTorch script under the real torchrun, with DDP or FSDP2."""

import os
import signal
import time
from pathlib import Path

from tests.faults.trial import LEASE_SECONDS, OUTAGES, Trial

TRAINEE = Path(__file__).with_name("torch_trainee.py")
TIMEOUT_SECONDS = 8
TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node", 2, "--max-restarts", 1, TRAINEE]
RANKS = (0, 1)


def logged(folder, rank, kind):
    """The whole lines of one kind in a rank's log, less their first word."""
    path = folder / f"log-{rank}"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [words[1:] for words in map(str.split, lines) if words[0] == kind]


class TorchTrial(Trial):
    FAULTS = (
        *OUTAGES, "hold_past_timeout", "preempt", "signal_rank", "kill_rank", "raise_error",
    )  # fmt: skip
    SIZE, OP, WEIGHT = len(RANKS), "1/tanh", "0.weight"

    def __init__(self, rig, seed):
        super().__init__(rig, seed)
        self.wrapper, self.folder, self.starts = self.wrapper_of(seed), rig.folder(), 0

    @staticmethod
    def wrapper_of(seed):
        return ("ddp", "fsdp")[seed % 2]

    @property
    def stderr(self):
        return self.launcher.stderr

    def launch(self):
        self.starts += 1
        self.launcher = self.lab.start(
            "stepgate", "run", "--debugger", self.proxy.address, "--",
            *TORCHRUN, self.folder, self.wrapper,
            env={"STEPGATE_JOB": self.job, "STEPGATE_LEASE_SECONDS": LEASE_SECONDS},
        )  # fmt: skip
        self.until(self.has_started)

    def has_started(self):
        return all(len(logged(self.folder, rank, "from")) >= self.starts for rank in RANKS)

    def is_alive(self):
        return not self.launcher.popen.poll()

    def ask_to_finish(self):
        (self.folder / "finish").touch()

    def has_finished(self):
        return self.launcher.popen.poll() == 0

    def compare_weights(self):
        """After every step of every attempt, and with no restart that the trial did not cause."""
        assert "switched off" not in self.stderr
        for rank in RANKS:
            hashes = [(int(step), each) for step, each in logged(self.folder, rank, "step")]
            reference = self.undebugged(max(hashes)[0] + 1)[rank]
            assert all(each == reference[step] for step, each in hashes), "other weights"
            assert len(logged(self.folder, rank, "from")) == self.starts, "a rank crashed"

    def undebugged(self, steps):
        """Each rank's hashes, for that many steps at least."""
        known = self.rig.references
        if len(known.get(self.wrapper, [[]])[0]) < steps:
            folder = self.rig.folder()
            self.lab.start(*TORCHRUN, folder, self.wrapper, max(400, 2 * steps)).finish()
            known[self.wrapper] = [[h for _, h in logged(folder, r, "step")] for r in RANKS]
        return known[self.wrapper]

    def hold_past_timeout(self):
        self.try_commands("pause")
        time.sleep(1.25 * TIMEOUT_SECONDS)  # Its passing is the fault.
        self.until(self.all_held_at_one_gate)
        self.try_commands("continue --background")
        self.until_it_trains()
        self.finish()
        assert logged(self.folder, 0, "timeout") == [[str(TIMEOUT_SECONDS)]], "another timeout"

    def preempt(self):
        """The launcher is told to end. With no console's help, no step may be lost."""
        self.launcher.popen.send_signal(signal.SIGTERM)
        self.launcher.wait()
        for rank in RANKS:
            done = len(logged(self.folder, rank, "step"))
            assert logged(self.folder, rank, "saved") == [[str(done)]], "no checkpoint"
        self.job += "-again"
        self.launch()
        self.until(lambda: {row["step"] for row in self.workers()} == {done})
        self.finish()

    def signal_rank(self):
        os.kill(self.victim()["pid"], signal.SIGUSR1)
        self.until(lambda: all(logged(self.folder, rank, "saved") for rank in RANKS))
        self.until(self.all_held_at_one_gate)
        self.finish()

    def kill_rank(self):
        victim, number = self.victim(), self.random.choice([signal.SIGKILL, signal.SIGSEGV])
        os.kill(victim["pid"], number)
        finding = self.see_restart()
        assert (finding["kind"], finding["rank"]) == ("lost_worker", victim["rank"])
        assert number.name in finding["message"]

    def raise_error(self):
        rank = self.victim()["rank"]
        self.try_commands("delete", self.random.choice(["detach", "continue --background"]))
        (self.folder / f"raise-{rank}").touch()
        finding = self.see_restart()
        assert (finding["kind"], finding["rank"]) == ("exception", rank)

    def see_restart(self):
        """With no console's help, it must come back as the same job. Returns its one finding."""
        self.starts += 1
        self.until(self.has_started)
        self.try_commands("delete")
        if any(row["state"] == "held" for row in self.workers()):  # At a breakpoint of before.
            assert self.try_commands("wait")["stop"]["reason"] == "breakpoint"
            self.try_commands("continue --background")
        self.until_it_trains()
        self.until(self.all_held_at_one_gate)
        assert {row["step"] for row in self.workers()} <= self.steps_reached(), "miscounted"
        (row,) = [row for row in self.console()("jobs --all")["jobs"] if self.job in row["job"]]
        assert row["attempts"] == 2
        (finding,) = self.try_commands("findings")["findings"]
        self.finish()
        return finding

    def steps_reached(self):
        """A rank at a gate has yet to log the step that it has just made."""
        return {int(logged(self.folder, rank, "step")[-1][0]) + 2 for rank in RANKS}

    def until_it_trains(self):
        before = len(logged(self.folder, 0, "step"))
        self.until(lambda: len(logged(self.folder, 0, "step")) > before + 2)

    def victim(self):
        victim = self.random.choice(self.workers())
        self.story.append(f"{self.fault} {victim['rank']}")
        return victim
