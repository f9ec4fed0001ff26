"""The classic optimizers, with TensorFlow's arguments, defaults and slot names."""

from collections.abc import Sequence
from typing import Any

from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.default_graph import control_dependencies
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.framework.state import Cell, OpContext
from stepgate.graph.op_api import ops
from stepgate.graph.ops.basic import group
from stepgate.graph.registry import defop
from stepgate.graph.train import update_rules as rules
from stepgate.graph.train.optimizer import Optimizer
from stepgate.graph.train.update_ops import UpdateRule
from stepgate.graph.variables.variables import Variable


class _RuleOptimizer(Optimizer):
    """An optimizer given by a rule, its slots' starting values and its settings, in order."""

    def __init__(
        self,
        use_locking: bool,
        name: str,
        rule: UpdateRule,
        slots: dict[str, float],
        **settings: Any,
    ) -> None:
        super().__init__(use_locking, name)
        self._rule, self._slot_fills, self._settings = rule, slots, settings
        self._slot_op_names: dict[str, str | None] = {}
        self._learning_rate = self._lr = settings["learning_rate"]
        self._tensors: list[Tensor] = []

    def _create_slots(self, var_list: Sequence[Variable]) -> None:
        for var in var_list:
            for slot, fill in self._slot_fills.items():
                self._filled_slot(var, fill, slot, self._slot_op_names.get(slot) or self._name)

    def _prepare(self) -> None:
        self._tensors = [
            convert_to_tensor(value() if callable(value) else value, name=name)
            for name, value in self._settings.items()
        ]

    def _apply_dense(self, grad: Any, var: Variable) -> Operation:
        slots = [self.get_slot(var, slot) for slot in self._slot_fills]
        return self._rule([var, *slots], grad, [ops.cast(t, var.dtype) for t in self._tensors])

    _apply_sparse = _apply_dense


def _require(holds: bool, name: str, value: float, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {wanted}, but is {value}.")


class GradientDescentOptimizer(_RuleOptimizer):
    def __init__(
        self, learning_rate: Any, use_locking: bool = False, name: str = "GradientDescent"
    ) -> None:
        super().__init__(use_locking, name, rules.GRADIENT_DESCENT, {}, learning_rate=learning_rate)


class MomentumOptimizer(_RuleOptimizer):
    def __init__(
        self,
        learning_rate: Any,
        momentum: Any,
        use_locking: bool = False,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        rule = rules.NESTEROV if use_nesterov else rules.MOMENTUM
        super().__init__(
            use_locking, name, rule, {"momentum": 0}, learning_rate=learning_rate, momentum=momentum
        )


class AdagradOptimizer(_RuleOptimizer):
    def __init__(
        self,
        learning_rate: Any,
        initial_accumulator_value: float = 0.1,
        use_locking: bool = False,
        name: str = "Adagrad",
    ) -> None:
        start = initial_accumulator_value
        _require(start > 0, "initial_accumulator_value", start, "positive")
        super().__init__(
            use_locking, name, rules.ADAGRAD, {"accumulator": start}, learning_rate=learning_rate
        )


class AdadeltaOptimizer(_RuleOptimizer):
    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.95,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adadelta",
    ) -> None:
        settings = {"learning_rate": learning_rate, "rho": rho, "epsilon": epsilon}
        slots = {"accum": 0.0, "accum_update": 0.0}
        super().__init__(use_locking, name, rules.ADADELTA, slots, **settings)


class RMSPropOptimizer(_RuleOptimizer):
    def __init__(
        self,
        learning_rate: Any,
        decay: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        name: str = "RMSProp",
    ) -> None:
        super().__init__(
            use_locking,
            name,
            rules.CENTERED_RMSPROP if centered else rules.RMSPROP,
            {"rms": 1, "mg": 0, "momentum": 0} if centered else {"rms": 1, "momentum": 0},
            learning_rate=learning_rate,
            decay=decay,
            momentum=momentum,
            epsilon=epsilon,
        )


def _advance_powers(ctx: OpContext, first: Cell, second: Cell, beta1: Any, beta2: Any) -> None:
    for cell, beta in ((first, beta1), (second, beta2)):
        cell.write(cell.read() * beta.astype(cell.read().dtype))


# An update itself, so that a step which the debugger skips leaves the bias correction alone.
_ADVANCE_POWERS = defop(
    "AdvanceAdamPowers",
    kernel=_advance_powers,
    infer=lambda *inputs: [],
    grad=NO_GRADIENT,
    refs=2,
    update=True,
)


class AdamOptimizer(_RuleOptimizer):
    """Adam. As in TensorFlow, a sparse gradient still moves every row."""

    _RULE = rules.ADAM

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adam",
    ) -> None:
        settings = {"learning_rate": learning_rate, "beta1": beta1, "beta2": beta2}
        super().__init__(
            use_locking, name, self._RULE, {"m": 0, "v": 0}, **settings, epsilon=epsilon
        )

    def _create_slots(self, var_list: Sequence[Variable]) -> None:
        for beta in ("beta1", "beta2"):
            self._create_non_slot_variable(self._settings[beta], f"{beta}_power", var_list[0])
        super()._create_slots(var_list)

    def _get_beta_accumulators(self) -> list[Variable]:
        return [self._get_non_slot_variable(name) for name in ("beta1_power", "beta2_power")]

    def _prepare(self) -> None:
        super()._prepare()
        self._tensors += [power.value() for power in self._get_beta_accumulators()]

    def _finish(self, update_ops: list[Any], name_scope: str) -> Operation:
        with control_dependencies(update_ops):
            advance = _ADVANCE_POWERS.op(*self._get_beta_accumulators(), *self._tensors[1:3])
        return group(update_ops, advance, name=name_scope)


class LazyAdamOptimizer(AdamOptimizer):
    """Adam that moves only the rows of a sparse gradient."""

    _RULE = rules.LAZY_ADAM


class FtrlOptimizer(_RuleOptimizer):
    def __init__(
        self,
        learning_rate: Any,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "Ftrl",
        accum_name: str | None = None,
        linear_name: str | None = None,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float | None = None,
    ) -> None:
        start, power = initial_accumulator_value, learning_rate_power
        penalties = {
            "l1_regularization_strength": l1_regularization_strength,
            "l2_regularization_strength": l2_regularization_strength,
            "l2_shrinkage_regularization_strength": l2_shrinkage_regularization_strength,
            "beta": beta or 0.0,
        }
        for key, value in {"initial_accumulator_value": start, **penalties}.items():
            _require(value >= 0, key, value, "positive or zero")
        _require(power <= 0, "learning_rate_power", power, "negative or zero")
        super().__init__(
            use_locking,
            name,
            rules.FTRL,
            {"accum": start, "linear": 0},
            learning_rate=learning_rate,
            learning_rate_power=power,
            **penalties,
        )
        self._slot_op_names = {"accum": accum_name, "linear": linear_name}


class ProximalGradientDescentOptimizer(_RuleOptimizer):
    def __init__(
        self,
        learning_rate: Any,
        l1_regularization_strength: Any = 0.0,
        l2_regularization_strength: Any = 0.0,
        use_locking: bool = False,
        name: str = "ProximalGradientDescent",
    ) -> None:
        l1, l2 = l1_regularization_strength, l2_regularization_strength
        super().__init__(
            use_locking, name, rules.PROXIMAL, {}, learning_rate=learning_rate, l1=l1, l2=l2
        )


class ProximalAdagradOptimizer(_RuleOptimizer):
    def __init__(
        self,
        learning_rate: Any,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Any = 0.0,
        l2_regularization_strength: Any = 0.0,
        use_locking: bool = False,
        name: str = "ProximalAdagrad",
    ) -> None:
        start = initial_accumulator_value
        _require(start > 0, "initial_accumulator_value", start, "positive")
        super().__init__(
            use_locking,
            name,
            rules.PROXIMAL_ADAGRAD,
            {"accumulator": start},
            learning_rate=learning_rate,
            l1=l1_regularization_strength,
            l2=l2_regularization_strength,
        )
