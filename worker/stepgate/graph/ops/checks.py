"""Ops that fail a run when values are not as they should be."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgate.graph.framework.constants import constant_value, convert_alike, convert_to_tensor
from stepgate.graph.framework.default_graph import control_dependencies, name_scope
from stepgate.graph.framework.graph import Operation, Tensor
from stepgate.graph.ops import logic, reductions, shaping
from stepgate.graph.ops.basic import Assert, identity
from stepgate.graph.ops.common import either, invalid, like_float
from stepgate.graph.registry import defop


def _check_numerics(x: Any, *, message: str) -> Any:
    if np.isfinite(x).all():
        return x
    found = [word for word, test in (("Inf", np.isinf), ("NaN", np.isnan)) if test(x).any()]
    raise invalid(f"{message} : Tensor had {' and '.join(found)} values")


_CHECK_NUMERICS = defop(
    "CheckNumerics",
    kernel=_check_numerics,
    infer=like_float,
    grad=lambda op, grad: [
        check_numerics(
            grad,
            "Not a number (NaN) or infinity (Inf) values detected in gradient. "
            + op.attrs["message"],
        )
    ],
    args=("tensor",),
)


def check_numerics(tensor: Any, message: str, name: str | None = None) -> Tensor:
    """Pass `tensor` on, or fail the run if it holds a NaN or an infinity."""
    return _CHECK_NUMERICS(tensor, name=name, message=message)


def assert_all_finite(
    t: Any = None, msg: Any = None, name: str | None = None, x: Any = None, message: Any = None
) -> Tensor:
    x, message = either("x", x, "t", t), either("message", message, "msg", msg)
    with name_scope(name, "VerifyFinite", [x]), control_dependencies([check_numerics(x, message)]):
        return identity(x, "control_dependency")


def _require(holds: Tensor, claim: str, data: list[Any], summarize: Any, message: Any) -> Operation:
    """Assert that all of `holds` is true, at once if the graph already settles that it is not."""
    everywhere = reductions.reduce_all(holds)
    text = f"{message or ''} Condition {claim} did not hold element-wise:".strip()
    known = constant_value(everywhere)
    if known is not None and not known:
        raise invalid(text)
    return Assert(everywhere, [text, *data], summarize)


def _comparing(test: str, symbol: str) -> Callable[..., Operation]:
    def build(
        x: Any,
        y: Any,
        data: Any = None,
        summarize: int | None = None,
        message: str | None = None,
        name: str | None = None,
    ) -> Operation:
        with name_scope(name, f"assert_{test}", [x, y]):
            x, y = convert_alike([x, y], ["x", "y"])
            shown = [f"x ({x.name}) =", x, f"y ({y.name}) =", y] if data is None else data
            return _require(getattr(logic, test)(x, y), f"x {symbol} y", shown, summarize, message)

    return build


def _against_zero(test: str, symbol: str, default_name: str) -> Callable[..., Operation]:
    def build(
        x: Any,
        data: Any = None,
        summarize: int | None = None,
        message: str | None = None,
        name: str | None = None,
    ) -> Operation:
        with name_scope(name, default_name, [x]):
            x = convert_to_tensor(x, name="x")
            shown = [f"x ({x.name}) =", x] if data is None else data
            return _require(getattr(logic, test)(x, 0), f"x {symbol} 0", shown, summarize, message)

    return build


assert_equal = _comparing("equal", "==")
assert_none_equal = _comparing("not_equal", "!=")
assert_less = _comparing("less", "<")
assert_less_equal = _comparing("less_equal", "<=")
assert_greater = _comparing("greater", ">")
assert_greater_equal = _comparing("greater_equal", ">=")
assert_positive = _against_zero("greater", ">", "assert_positive")
assert_negative = _against_zero("less", "<", "assert_negative")
assert_non_negative = _against_zero("greater_equal", ">=", "assert_non_negative")
assert_non_positive = _against_zero("less_equal", "<=", "assert_non_positive")


def assert_rank(
    x: Any,
    rank: int,
    data: Any = None,
    summarize: int | None = None,
    message: str | None = None,
    name: str | None = None,
) -> Operation:
    with name_scope(name, "assert_rank", [x]):
        x = convert_to_tensor(x, name="x")
        x.shape.assert_has_rank(rank)
        shown = [shaping.shape(x)] if data is None else data
        holds = logic.equal(shaping.rank(x), rank)
        return _require(holds, f"rank(x) == {rank}", shown, summarize, message)
