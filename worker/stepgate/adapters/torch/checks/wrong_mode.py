"""A model that trains in `eval()`, or is validated in `train()`."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from stepgate.adapters.torch.names import modules_in, unwrapped
from stepgate.adapters.torch.sites import stack_at
from stepgate.adapters.torch.tensors import storage_of, tensors_in
from stepgate.agent.interface import Observation
from stepgate_common.frame import Location

FEWEST_STEPS = 3
"""For how many steps in a row a model must train in `eval()`."""
MAX_EVALUATIONS = 8
"""In this many evaluations in `train()`, what becomes of the outputs is followed."""
_SCORING = ("eq", "ne", "equal", "isclose", "sub", "rsub", "cross_entropy")


@dataclass(slots=True)
class _Model:
    trained: bool = False
    in_eval: bool | None = None
    """Its mode at its last training call."""
    evaluated: bool = False
    """Whether it has been evaluated in `eval()`, and no mode has been set since."""
    set_to_train: bool = False
    """Whether `train()` has been called since its last training call."""
    eval_at: Location | None = None
    suspected: tuple[int, Location | None, str] | None = None
    """The step from which it has trained in `eval()`, the call, and why it is in that mode."""
    has_dropout: bool = False


@dataclass(slots=True)
class _EvaluationInTrain:
    """The calls of one model in `train()`, with no gradients, between two training calls."""

    model: nn.Module
    step: int
    at: Location | None
    loader_batches: int = 0
    scored: str = ""
    """What compared its outputs with something else."""
    excused: bool = False


class WrongMode:
    def __init__(self, report: Callable[[Observation], None]) -> None:
        self.evaluation: _EvaluationInTrain | None = None
        self._report = report
        self._models: WeakKeyDictionary[nn.Module, _Model] = WeakKeyDictionary()
        self._outputs: WeakSet[Any] = WeakSet()
        self._inputs: WeakKeyDictionary[Any, set[Any]] = WeakKeyDictionary()
        self._training: list[nn.Module] = []
        self._evaluations = 0

    def _of(self, model: nn.Module) -> _Model:
        if (known := self._models.get(model)) is None:
            known = self._models[model] = _Model()
        return known

    def saw_dropout(self) -> None:
        """The model that is being called has a dropout that is no module."""
        for model in self._training[-1:]:
            self._of(model).has_dropout = True

    def mode_set(self, module: nn.Module, training: bool, caller: FrameType) -> None:
        if (known := self._models.get(module)) is not None:
            known.evaluated, known.set_to_train = False, training
            if not training:
                known.eval_at = next(iter(stack_at(caller)), None)

    def training_call(self, called: nn.Module, step: int, caller: FrameType) -> bool:
        """Return whether the model is new, or has been evaluated since it last trained."""
        model = unwrapped(called)
        known = self._of(model)
        news, in_eval = known.in_eval is None or known.evaluated, not model.training
        if not in_eval:
            known.suspected = None
        elif not known.in_eval and (known.evaluated or known.in_eval is None):
            where = f" on line {known.eval_at.line}" if known.eval_at else ""
            why = f"the eval(){where} before an evaluation was never undone"
            known.suspected = step, next(iter(stack_at(caller)), None), why * known.evaluated
        known.in_eval, known.evaluated, known.set_to_train = in_eval, False, False
        if model not in self._training:
            self._training.append(model)
        return news

    def before_update(self, step: int, is_updated: Callable[[nn.Module], bool]) -> None:
        """Only a model whose own weights are updated is training."""
        models, self._training = self._training, []
        for model in models:
            known = self._of(model)
            known.trained = known.trained or is_updated(model)
            if known.suspected is not None and step + 1 - known.suspected[0] >= FEWEST_STEPS:
                (since, at, why), known.suspected = known.suspected, None
                if is_updated(model) and (layers := self._affected(model, by_statistics=bool(why))):
                    message = (
                        f"{type(model).__name__} has trained in eval() since step {since}: "
                        f"{why or 'it was never put in train()'}. That switches off {layers}."
                    )
                    fix = "Call model.train() before training, and again after each evaluation."
                    self._report(
                        Observation("wrong_mode", "eval()", message, fix, "forward", since, at)
                    )
        if self.evaluation is not None:
            self.judge_evaluation()

    def evaluation_call(
        self, called: nn.Module, arguments: Any, step: int, caller: FrameType
    ) -> None:
        model = unwrapped(called)
        known = self._of(model)
        if not model.training:
            known.evaluated = True
        elif known.trained and not known.set_to_train and self._evaluations < MAX_EVALUATIONS:
            if self.evaluation is None:
                self.evaluation = _EvaluationInTrain(
                    model, step, next(iter(stack_at(caller)), None)
                )
            if self.evaluation.model is model:
                self._note_input(arguments)

    def _note_input(self, arguments: Any) -> None:
        """An input that comes twice is being sampled, or is the training batch itself."""
        first = next(tensors_in(arguments), None)
        if (
            self.evaluation is not None
            and first is not None
            and (storage := storage_of(first)) is not None
        ):
            seen = self._inputs.setdefault(storage, set())
            place = first.storage_offset(), first.numel()
            self.evaluation.excused |= place in seen
            seen.add(place)

    def evaluated(self, called: nn.Module, result: Any, *, of_other_loader: bool) -> None:
        if (now := self.evaluation) is not None and now.model is unwrapped(called):
            now.loader_batches += of_other_loader
            for tensor in tensors_in(result):
                self._follow(tensor)
                if not tensor.dim() and tensor.is_floating_point():
                    now.scored = "it returned a loss"

    def after_function(self, name: str, arguments: Any, result: Any) -> None:
        """An output that is compared with other data is scored. One that training reads is not."""
        assert self.evaluation is not None
        given = list(tensors_in(arguments))
        ours = [
            each
            for each in given
            if (storage := storage_of(each)) is not None and storage in self._outputs
        ]
        if not ours:
            return
        others = [each for each in given if all(each is not own for own in ours)]
        if any(each.requires_grad for each in others):
            self.evaluation.excused = True
        elif (name in _SCORING or "loss" in name or "entropy" in name) and any(
            each.shape[:1] == ours[0].shape[:1] and each.numel() > 1 for each in others
        ):
            self.evaluation.scored = self.evaluation.scored or f"its output went to {name}"
        for tensor in tensors_in(result):
            self._follow(tensor)

    def _follow(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._outputs.add(storage)

    def training_reads(self, arguments: Any) -> None:
        """It is no validation if a training call is given its output, or its input."""
        self._note_input(arguments)
        storages = filter(lambda each: each is not None, map(storage_of, tensors_in(arguments)))
        if self.evaluation is not None and any(each in self._outputs for each in storages):
            self.evaluation.excused = True

    def judge_evaluation(self) -> None:
        now, self.evaluation = self.evaluation, None
        self._outputs, self._inputs = WeakSet(), WeakKeyDictionary()
        if now is None:
            return
        self._evaluations += 1
        scored = now.scored or f"it read {now.loader_batches} batches of another loader" * (
            now.loader_batches > 1
        )
        if (
            scored
            and not now.excused
            and (layers := self._affected(now.model, by_statistics=True, training=True))
        ):
            self._evaluations = MAX_EVALUATIONS
            message = (
                f"{type(now.model).__name__} is validated in train(): it ran with no gradients, "
                f"and {scored}. That leaves on {layers}."
            )
            fix = "Call model.eval() before validating, and model.train() afterwards."
            self._report(
                Observation("wrong_mode", "train()", message, fix, "forward", now.step, now.at)
            )

    def _affected(self, model: nn.Module, *, by_statistics: bool, training: bool = False) -> str:
        """Name what the mode changes. Statistics frozen from the start are meant to be."""
        counts = {"dropout": 0, "batch normalisation": 0}
        for module in (each for each in modules_in(model) if each.training == training):
            kind, rate = type(module).__name__, vars(module).get("p", vars(module).get("dropout"))
            if "BatchNorm" in kind:
                counts["batch normalisation"] += (
                    by_statistics and getattr(module, "running_mean", None) is not None
                )
            elif "Drop" in kind or isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                counts["dropout"] += bool(vars(module).get("drop_prob", rate))
        words = [
            f"{name} in {count} layer{'s' * (count > 1)}" for name, count in counts.items() if count
        ]
        if self._of(model).has_dropout and not counts["dropout"]:
            words.append("dropout")
        return " and ".join(words)
