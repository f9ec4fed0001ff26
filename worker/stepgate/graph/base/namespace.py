"""Namespaces such as `tf.nn`, and the errors for what Stepgate lacks."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


def missing_name(namespace: str, name: str, known: Iterable[str]) -> AttributeError:
    """Return the error for a name that `namespace` does not offer."""
    near = difflib.get_close_matches(name, [k for k in known if not k.startswith("_")], 1, 0.75)
    hint = (
        f"Did you mean {namespace}.{near[0]}?" if near else f"dir({namespace}) lists what it has."
    )
    return AttributeError(f"Stepgate's graph engine lacks {namespace}.{name}. {hint}")


def unsupported(function: str, **arguments: Any) -> None:
    """Refuse each of these arguments unless it is None, so that none is ignored in silence."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"Stepgate's graph engine lacks the `{name}` argument of {function}; leave it out."
            )


class Namespace:
    """A group of public names."""

    def __init__(self, name: str, /, **members: Any) -> None:
        self.__name__ = name
        self.__dict__.update(members)

    def __getattr__(self, name: str) -> Any:
        raise missing_name(self.__dict__.get("__name__", "tf"), name, self.__dict__)

    def __repr__(self) -> str:
        return f"<namespace {self.__name__}>"


def named(kind: str, table: Mapping[str, Any], name: str) -> Any:
    """Return a table's entry; "glorot_uniform" and "GlorotUniform" are one name."""
    for key, entry in table.items():
        if key.replace("_", "").lower() == name.replace("_", "").lower():
            return entry
    raise ValueError(f"Unknown {kind}: {name!r}. Stepgate has {', '.join(sorted(table))}.")
