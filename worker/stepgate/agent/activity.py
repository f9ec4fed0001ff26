"""What the training thread is doing, as the link's thread needs to know it."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType

from stepgate_protos.v1.finding_pb2 import RankStack


@dataclass(slots=True)
class Activity:
    """The training thread writes these with no lock, and the link reads them."""

    run: int = 0
    run_at_gate: int = 0
    step_runs: int = 0
    training: bool = False
    epoch: int | None = None
    step_told: bool = False
    collective: str = ""
    peers: Iterable[int] = ()
    """The ranks that this collective needs; none for all of the job's."""
    collectives: int = 0
    """How many it has entered with all other ranks."""
    waits: int = 0
    """How many it has entered or waited for, in any group."""
    in_collective: bool = False
    thread: int = 0
    loop: dict[CodeType, int] = field(default_factory=dict)
    """The functions that enclose the training loop, each with the instruction that it is at."""
    saved_after_run: int = -1
    loader: Callable[[], RankStack | None] | None = None
    """Says who owes the thread a batch, if it is waiting for one."""
    crash: BaseException | None = None
    error: BaseException | None = None
    """The error at which it is held."""
    hold_frame: FrameType | None = None
    """Our own frame in which it is held. What lies inside that changes with each question."""
    line_frame: FrameType | None = None
    """The frame on whose line it is held."""
    lines_changed: bool = False
    """Whether the next run must see to the tracing of lines, or to what reading a frame left."""
    interrupted: bool = False
    switched_off: str = ""
    starting: bool = True
    done: bool = False

    @property
    def in_step(self) -> bool:
        return self.training and self.run > self.run_at_gate

    def enter_collective(self, name: str, count: int = 1, peers: Iterable[int] = ()) -> None:
        self.collective, self.peers, self.in_collective = name, peers, True
        self.collectives += count
        self.waits += 1

    def note_loop(self) -> None:
        loop = {}
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            loop[frame.f_code], frame = frame.f_lasti, frame.f_back
        self.loop = loop
