"""Choose the forward passes to scan, and what to look for in each."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stepgate.adapters.torch.capture.scan import Scan, ScannedCall, ScanWatcher
from stepgate.adapters.torch.checks.batch_mixing import BatchMixing, BatchShapes, RowTrial
from stepgate.adapters.torch.checks.broadcast_loss import BroadcastLoss
from stepgate.adapters.torch.checks.double_softmax import DoubleSoftmax
from stepgate.adapters.torch.checks.future_leak import FutureLeak, NextTokens, TokenTrial
from stepgate.adapters.torch.devices import Reading
from stepgate.agent.interface import Observation
from stepgate.agent.script_values import warn_once

FIRST_PASSES = 3
"""The loss of this many is looked at: a GAN has several losses in a step."""
MAX_PASSES = 12
MAX_CHANGES = 4
"""After this many changes of mode, or new models, no further one is scanned."""


class _Dropouts(ScanWatcher):
    def __init__(self, seen: Callable[[], None]) -> None:
        self._seen = seen

    def after(self, call: ScannedCall, result: Any) -> None:
        if "dropout" in call.name and call.module is not None and call.argument(1, "p"):
            self._seen()


class EarlyPasses:
    def __init__(
        self, report: Callable[[Observation], None], saw_dropout: Callable[[], None]
    ) -> None:
        self.scan: Scan | None = None
        self.wanted = True
        """Whether the next forward pass is to be scanned."""
        self.awaited: list[tuple[Callable[[], Observation | None], Reading]] = []
        self._report, self._saw_dropout = report, saw_dropout
        self._mixing, self._leak = BatchMixing(report), FutureLeak(report)
        self._watchers: list[ScanWatcher] = []
        self._passes = self._begun = self._changes = 0
        self._until = FIRST_PASSES

    def look_again(self) -> None:
        """The job has changed mode, or begun to train another model."""
        if self._passes and not self.wanted and self._changes < MAX_CHANGES:
            self._changes, self._until, self.wanted = self._changes + 1, self._passes + 1, True
            self._begun = 0

    def begin(self) -> None:
        def later(verdict: Callable[[], Observation | None], reading: Reading) -> None:
            self.awaited.append((verdict, reading))

        watchers: list[ScanWatcher] = [
            BroadcastLoss(self._report),
            DoubleSoftmax(self._report, later),
        ]
        if not self._passes:
            watchers += [BatchShapes(), NextTokens(), _Dropouts(self._saw_dropout)]
        elif not self._mixing.done:
            watchers.append(self._mixing.trial())
        elif not self._leak.done and not self._mixing.found:
            watchers.append(self._leak.trial())
        self._watchers, self._begun = watchers, self._begun + 1
        self.scan = Scan(watchers, lambda error: warn_once(f"one of the checks failed: {error!r}"))
        self.wanted = False

    def drop(self) -> None:
        """The forward pass has come to nothing."""
        if self.scan is not None:
            self.scan.close()
            self.scan, self._watchers = None, []
            self.wanted = self._begun < MAX_PASSES

    def finish(self, roots: Sequence[Tensor], rows: int) -> None:
        """`rows` is how many the batch has, or 0."""
        if self.scan is None:
            return
        self.scan.tell("finish", roots)
        found: dict[type, Any] = {type(each): each for each in self._watchers}
        if BatchShapes in found:
            tokens = found[NextTokens].tokens
            is_input = tokens is not None and found[BatchShapes].is_tokens and not tokens.embedding
            self._mixing.plan(found[BatchShapes], rows, 1 - tokens.time_axis if is_input else None)
            self._leak.plan(tokens)
        elif RowTrial in found:
            self._mixing.judge(found[RowTrial])
        elif TokenTrial in found:
            self._leak.judge(found[TokenTrial])
        self.drop()
        self._passes += 1
        trying = not self._mixing.done or not (self._leak.done or self._mixing.found)
        self.wanted &= trying or self._passes < self._until

    def collect(self) -> None:
        """Give the verdicts whose readings the step's sync has brought."""
        waiting, self.awaited = self.awaited, []
        for verdict, reading in waiting:
            if reading.arrived is None:
                self.awaited.append((verdict, reading))
            elif (found := verdict()) is not None:
                self._report(found)
