"""`tf.app.flags` and `tf.app.run`, over abseil's flags as in TensorFlow."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from absl import flags as absl_flags

_HELP_ARGUMENTS = frozenset({"-h", "--help", "--helpshort", "--helpfull"})
_OLD_KEYWORDS = {"flag_name": "name", "default_value": "default", "docstring": "help"}


class _Flags:
    """abseil's flag values, parsed on the first read so that `tf.app.run` is optional."""

    def __getattr__(self, name: str) -> Any:
        values = absl_flags.FLAGS
        if name in values and not values.is_parsed():
            values(sys.argv, known_only=True)
        return getattr(values, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(absl_flags.FLAGS, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(absl_flags.FLAGS, name)

    def __call__(self, argv: Sequence[str], known_only: bool = False) -> list[str]:
        return absl_flags.FLAGS(argv, known_only=known_only)

    def __getitem__(self, name: str) -> Any:
        return absl_flags.FLAGS[name]

    def __contains__(self, name: str) -> bool:
        return name in absl_flags.FLAGS

    def __iter__(self) -> Iterator[str]:
        return iter(absl_flags.FLAGS)

    def __str__(self) -> str:
        return str(absl_flags.FLAGS)


def _definer(define: Callable[..., Any]) -> Callable[..., Any]:
    def define_flag(*args: Any, **kwargs: Any) -> Any:
        kwargs = {_OLD_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        # abseil files a flag under its caller's module, which would otherwise be this one.
        module = sys._getframe(1).f_globals.get("__name__")
        kwargs.setdefault("module_name", sys.argv[0] if module == "__main__" else module)
        return define(*args, **kwargs)

    return define_flag


FLAGS = _Flags()
NAMES: dict[str, Any] = {
    name: _definer(getattr(absl_flags, name))
    if name.startswith("DEFINE_") and name != "DEFINE_flag"
    else getattr(absl_flags, name)
    for name in absl_flags.__all__
} | {"FLAGS": FLAGS}


def run(
    main: Callable[[list[str]], Any] | None = None, argv: Sequence[str] | None = None
) -> NoReturn:
    """Parse the flags, call `main` with the other arguments, and exit with its result."""
    arguments = list(sys.argv if argv is None else argv)
    script = sys.modules["__main__"]
    if any(a in _HELP_ARGUMENTS and a.lstrip("-") not in FLAGS for a in arguments[1:]):
        print(script.__doc__ or f"usage: {arguments[0]} [flags]")
        print(absl_flags.FLAGS.get_help(include_special_flags=False))
        sys.exit(0)
    try:
        rest = absl_flags.FLAGS(arguments, known_only=True)
    except absl_flags.Error as error:
        sys.exit(f"Bad flags: {error}\nPass --help to list the flags.")
    sys.exit((main or script.main)(rest))
