"""Tell a JAX or TensorFlow script that has no `stepgate.watch` which function to wrap.

That is the outermost compiled function in which it first takes a gradient.
"""

import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

_COMPILERS = ("jax/_src/pjit.py", "jax/_src/pmap.py")
_IN_FIT = re.compile(r"keras/src/backend/\w+/trainer\.py|stepgate/adapters/keras/")


class WatchAdvice:
    def __init__(self) -> None:
        self.wanted = True

    def settle(self) -> None:
        self.wanted = False

    def install(self, module: Any) -> None:
        """Wrap the calls that take a gradient. What they compute stays as it is."""
        with suppress(AttributeError):
            if module.__name__ == "tensorflow":
                module.GradientTape.gradient = self._noting(module.GradientTape.gradient)
            else:
                module.grad, module.value_and_grad = map(
                    self._making, (module.grad, module.value_and_grad)
                )

    def _making(self, transform: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(transform)
        def make(*args: Any, **kwargs: Any) -> Any:
            made = transform(*args, **kwargs)
            return self._noting(made) if self.wanted else made

        return make

    def _noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.wanted:
                self.wanted = False
                with suppress(Exception):  # WatchAdvice is never worth the job.
                    _advise(sys._getframe(1))
            return function(*args, **kwargs)

        return call


def _advise(caller: FrameType) -> None:
    from stepgate.agent.log import warn
    from stepgate.agent.usercode import is_user_file

    frames = [frame for frame, _ in traceback.walk_stack(caller)]
    files = [frame.f_code.co_filename for frame in frames]
    if any(map(_IN_FIT.search, files)):
        return
    own = [each.f_code for each, file in zip(frames, files, strict=True) if is_user_file(file)]
    code, is_compiled = _compiled(frames), True
    if code is None:
        code, is_compiled = own[0], False
    if code.co_name == "<module>":
        line = next(each.f_lineno for each in frames if each.f_code is code)
        what = (
            f"the loop's body at {code.co_filename}:{line}: move it into a function, and wrap that"
        )
    else:
        name = "step" if code.co_name == "<lambda>" else code.co_name
        what = (
            f"{code.co_name}, at {code.co_filename}:{code.co_firstlineno}: write "
            f"`{name} = stepgate.watch({name})`{', outside its jit or tf.function' * is_compiled}"
        )
    warn(f"this job is not debugged, since no step is watched. The gradient is taken in {what}.")


def _compiled(frames: list[FrameType]) -> CodeType | None:
    """`frames` are innermost first."""
    from stepgate.agent.usercode import is_user_file

    is_inside = False
    for frame in reversed(frames):
        code = frame.f_code
        if code.co_filename.endswith("polymorphic_function.py") and code.co_name == "__call__":
            # AutoGraph runs a copy of the function, which is in another file.
            function = inspect.unwrap(frame.f_locals["self"].python_function)
            if is_user_file((own := function.__code__).co_filename):
                return own  # type: ignore[no-any-return]
        is_inside |= code.co_filename.endswith(_COMPILERS)
        if is_inside and is_user_file(code.co_filename):
            return code
    return None


advice = WatchAdvice()
