"""The names of JAX that are private or that move between releases, each behind one of our own.

They are probed at import, by tracing a few tiny functions. Nothing is compiled or run.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from stepgate.adapters.compiled.probing import probe

with suppress(ImportError):  # The probes then say what is lost.
    import jax.extend.core

RELEASE = f"JAX {jax.__version__}"
PRINTS = ("debug_callback", "debug_print")
_CALLS = frozenset(
    ("jit", "call", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2")
)
_SCALAR = jax.ShapeDtypeStruct((), np.float32)


class ArgumentSet(NamedTuple):
    """Some of a function's parameters, as `jax.jit` was told of them."""

    numbers: Sequence[int] = ()
    keywords: Sequence[str] = ()

    def places(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int | str]:
        """Return the positions and the keywords that they have in one call."""
        count = len(args)
        found = [number % count for number in self.numbers if -count <= number < count]
        return [*found, *(keyword for keyword in self.keywords if keyword in kwargs)]


class JitOptions(NamedTuple):
    static: ArgumentSet
    donated: ArgumentSet


class LoopParts(NamedTuple):
    """A `scan` or a `while`.

    Its operands are the test's constants, the body's, the carries, and the arrays that are scanned.
    """

    body: Any
    test: Any
    """None for a `scan`."""
    test_constants: int
    body_constants: int
    carries: int
    length: int = 0
    reverse: bool = False


def jit_options(function: Callable[..., Any]) -> JitOptions | None:
    """Return what `jax.jit` was given; None if the function is not jitted, or that is unknown."""
    return _jit_options(function) if HAS_JIT_OPTIONS else None


def _jit_options(function: Callable[..., Any]) -> JitOptions | None:
    if (info := getattr(function, "_jit_info", None)) is None:
        return None
    return JitOptions(
        ArgumentSet(info.static_argnums or (), info.static_argnames or ()),
        ArgumentSet(info.donate_argnums or (), info.donate_argnames or ()),
    )


def is_tracing(arguments: Any) -> bool:
    """Whether a call with these arguments is being made under `jit`, `vmap`, `grad` or the like."""
    if HAS_TRACE_STATE:
        return not _trace_state() == _NOT_TRACING  # noqa: SIM201 (It defines only `==`.)
    # Under `jit`, even a function of nothing gives a tracer.
    return any(isinstance(each, jax.core.Tracer) for each in [*jax.tree.leaves(arguments), _zero()])


def coordinator() -> str:
    """Return the `host:port` that `jax.distributed.initialize` was given; "" if unknown."""
    with suppress(AttributeError):
        return str(jax._src.distributed.global_state.coordinator_address)
    return ""


def barrier(name: str, seconds: int) -> None:
    """Wait for every process at JAX's coordinator. It fails on all of them, or on none."""
    jax._src.distributed.global_state.client.wait_at_barrier(name, seconds * 1000)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, jax.extend.core.Literal)


def opened(closed: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr and the values of its constants. From JAX 0.11 it holds them itself."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def as_function(closed: Any) -> Callable[..., Sequence[Any]]:
    function: Callable[..., Sequence[Any]] = jax.extend.core.jaxpr_as_fun(closed)
    return function


def evaluate(eqn: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Run one equation."""
    primitive = eqn.primitive
    params = primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # Up to JAX 0.9.0.
    with eqn.ctx.manager:
        made = primitive.bind(*functions, *inputs, **params)
    return list(made) if primitive.multiple_results else [made]


def name_stack(eqn: Any) -> Iterator[tuple[str, bool]]:
    """Yield what an equation was made inside, and whether that is a scope or a transformation."""
    for entry in eqn.source_info.name_stack.stack:
        yield entry.name, type(entry).__name__ == "Scope"


def traceback_of(eqn: Any) -> Any:
    """Return where an equation was made, for `frames_in`; None if that is unknown."""
    return eqn.source_info.traceback if HAS_TRACEBACKS else None


def frames_in(traceback: Any) -> list[tuple[str, int, str]]:
    """Return the file, the line and the function of each frame, innermost first."""
    frames = traceback.frames if traceback else ()
    return [(frame.file_name, frame.line_num, frame.function_name) for frame in frames]


def called(eqn: Any) -> tuple[Any, str] | None:
    """Return the jaxpr that an equation only calls, and its name if it has one."""
    params = eqn.params if eqn.primitive.name in _CALLS else {}
    body = params.get("jaxpr") or params.get("call_jaxpr")
    return None if body is None else (body, str(params.get("name", "")))


def branches(eqn: Any) -> Sequence[Any] | None:
    """Return the jaxprs that a `cond` chooses from; None for an equation that is not opened."""
    return _branches(eqn) if HAS_CONTROL_FLOW else None


def _branches(eqn: Any) -> Sequence[Any] | None:
    return eqn.params["branches"] if eqn.primitive.name == "cond" else None


def loop_parts(eqn: Any) -> LoopParts | None:
    """Take a loop apart; None for an equation that is not opened."""
    return _loop_parts(eqn) if HAS_CONTROL_FLOW else None


def _loop_parts(eqn: Any) -> LoopParts | None:
    kind, params = eqn.primitive.name, eqn.params
    if kind == "while":
        counts = params["cond_nconsts"], params["body_nconsts"], len(eqn.outvars)
        return LoopParts(params["body_jaxpr"], params["cond_jaxpr"], *counts)
    if kind != "scan":
        return None
    if "ft_in" in params:  # From JAX 0.11.
        constants, carries, _ = map(len, params["ft_in"].unpack())
    else:
        constants, carries = params["num_consts"], params["num_carry"]
    body, length, reverse = params["jaxpr"], params["length"], params["reverse"]
    return LoopParts(body, None, 0, constants, carries, length, reverse)


def _trace_state() -> Any:
    moved = hasattr(jax.extend.core, "get_opaque_trace_state")  # From JAX 0.10.
    return (jax.extend.core if moved else jax.core).get_opaque_trace_state()


def _note_not_tracing() -> bool:
    global _NOT_TRACING
    with jax.core.eval_context():
        _NOT_TRACING = _trace_state()
        return bool(_trace_state() == _NOT_TRACING)


def _equations(function: Callable[[Any], Any]) -> list[Any]:
    with jax.disable_jit(False):
        return list(opened(jax.jit(function).trace(_SCALAR).jaxpr)[0].eqns)


def _reads_equations() -> bool:
    eqns = _equations(jax.grad(jax.named_scope("scope")(lambda x: lax.sin(x))))
    jax.eval_shape(lambda x: evaluate(eqns[0], [x]), _SCALAR)
    names = {entry for eqn in eqns for entry in name_stack(eqn)}
    known = {("scope", True), ("jvp", False), ("transpose", False)}
    return known <= names and not is_literal(eqns[0].invars[0])


def _reads_control_flow() -> bool:
    def sample(x: Any) -> Any:
        y, _ = lax.scan(lambda carry, _: (carry * x, None), x, length=2)
        return lax.cond(x < y, lax.sin, lax.cos, lax.while_loop(lambda z: z < x, lax.exp, y))

    eqns = _equations(sample)
    scan, loop = filter(None, map(_loop_parts, eqns))
    as_function(scan.body)
    return (scan[2:5], loop[2:5]) == ((0, 1, 1), (1, 0, 1)) and any(map(_branches, eqns))


def _reads_tracebacks() -> bool:
    (eqn,) = _equations(lambda x: lax.sin(x))
    return any(file == __file__ for file, _, _ in frames_in(eqn.source_info.traceback))


_NOT_TRACING: Any = None
_zero = jax.jit(lambda: 0)
_probe = partial(probe, RELEASE)

HAS_TRACE_STATE = _probe(_note_not_tracing, "each call of a watched step takes a little longer")
HAS_JIT_OPTIONS = _probe(
    lambda: _jit_options(_zero),
    "a step is checked but not replayed, and its donated arguments are not copied",
)
HAS_EQUATIONS = HAS_JIT_OPTIONS and _probe(
    _reads_equations, "a step is checked but not replayed, so no primitive is named"
)
HAS_CONTROL_FLOW = HAS_EQUATIONS and _probe(
    _reads_control_flow, "a replay shows a loop or a branch as one op, and nothing inside it"
)
HAS_TRACEBACKS = HAS_EQUATIONS and _probe(_reads_tracebacks, "a primitive has no source line")
