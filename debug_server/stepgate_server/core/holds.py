"""Whether a job may be held, and for what."""

from enum import Enum, auto

from stepgate_protos.v1 import worker_pb2 as pb

EVERY_STOP = 2**63


class Mode(Enum):
    ATTACHED = auto()
    """Moves, breakpoints and faults hold it."""
    PAUSING = auto()
    """The same, and its ranks are being brought to one gate, or are there."""
    DETACHED = auto()
    """Nothing holds it until a console steps, continues or pauses it, or sets a breakpoint."""
    SUSPENDED = auto()
    """The same for a job that has been told to end. It keeps its breakpoints for a restart."""
    ABORTED = auto()
    """Its workers are to exit. No mode follows this one."""


class Unattended(Enum):
    """What holds a job while no console is attached. With one, every fault does."""

    START_AND_FAULTS = auto()
    NAN = auto()
    NOTHING = auto()


class HoldPolicy:
    def __init__(self, unattended: Unattended, *, attended: bool) -> None:
        self.unattended = unattended
        self.attended = attended
        self._mode = self._before_suspension = Mode.ATTACHED

    @property
    def mode(self) -> Mode:
        return self._mode

    def enter(self, mode: Mode) -> None:
        if mode is Mode.SUSPENDED:
            self._before_suspension = self.running_mode
        if self._mode is not Mode.ABORTED:
            self._mode = mode

    @property
    def running_mode(self) -> Mode:
        """The mode in which the job goes on when no console has asked for another."""
        if self._mode is Mode.SUSPENDED:
            return self._before_suspension
        return Mode.ATTACHED if self._mode is Mode.PAUSING else self._mode

    @property
    def is_free(self) -> bool:
        return self._mode in (Mode.DETACHED, Mode.SUSPENDED)

    def apply_to(self, directive: pb.Directive) -> None:
        """Fill in a directive that has what consoles want, and take out what may not hold."""
        directive.abort = self._mode is Mode.ABORTED
        if self._mode is Mode.SUSPENDED:
            directive.ClearField("hold_at")
            directive.ClearField("breakpoints")
        if self.is_free:
            directive.released = EVERY_STOP
        else:
            wanted = self.attended or bool(directive.goal.filter)
            directive.stop_on_fault = wanted or self.unattended is Unattended.START_AND_FAULTS
            directive.stop_on_nan = self.unattended is Unattended.NAN
