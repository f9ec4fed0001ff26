"""Sort the words of a command line into arguments and options."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from stepgate_common.errors import StepgateError
from stepgate_common.language.patterns import near_names
from stepgate_server.commands.table import Command, Option, whole_number

_Value = TypeVar("_Value")


def parse(command: Command, tokens: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Return a command's words, and the value of each of its options."""
    flags = {_plain(flag): option for option in command.options for flag in option.spellings}
    options = {option.name: option.default for option in command.options}
    fewest, most = command.words
    words = []
    rest = iter(tokens)
    for token in rest:
        flag, equals, attached = token.partition("=")
        if option := flags.get(_plain(flag)):
            options[option.name] = _value(option, flag, iter([attached]) if equals else rest)
        elif _looks_like_flag(token) and (most is not None or token.startswith("--")):
            spellings = [flag for option in command.options for flag in option.spellings]
            near = near_names(flag, spellings, 1)
            hint = f"Did you mean {near[0]}?" if near else f"See `help {command.name}`."
            raise StepgateError(f"`{command.name}` has no option {flag[:80]}. {hint}")
        else:
            words.append(token)
    if len(words) < fewest or (most is not None and len(words) > most):
        problem = "needs more" if len(words) < fewest else f"did not expect {words[-1][:80]!r}"
        raise StepgateError(f"`{command.name}` {problem}. Usage: {command.usage}")
    return words, options


def read_word(what: str, word: str, read: Callable[[str], _Value]) -> _Value:
    """Read one word, turning a reader's complaint into a whole message."""
    try:
        return read(word)
    except StepgateError:
        raise
    except ValueError as wanted:
        raise StepgateError(f"{what} takes {wanted}, not {word[:80]!r}.") from None


def _plain(flag: str) -> str:
    return flag.lower().replace("_", "-")


def _looks_like_flag(token: str) -> bool:
    return token.startswith("-") and token.lstrip("-")[:1].isalpha()


def _value(option: Option, flag: str, rest: Iterator[str]) -> object:
    if not option.value and not option.choices:
        return True
    if (word := next(rest, None)) is None:
        raise StepgateError(f"{flag} needs a value: {option.syntax}")
    if option.choices and word.lower() not in option.choices:
        raise StepgateError(f"{flag} takes {', '.join(option.choices)}; not {word[:80]!r}.")
    return word.lower() if option.choices else read_word(flag, word, option.read)


def step_among(words: list[str]) -> tuple[int | None, list[str]]:
    """Take `step N`, or a bare number, out of a command's words."""
    for place, word in enumerate(words):
        if word.lower() == "step":
            number = read_word("`step`", "".join(words[place + 1 : place + 2]), whole_number)
            return number, words[:place] + words[place + 2 :]
    if len(words) == 1 and words[0].replace(",", "").isdecimal():
        return read_word("`step`", words[0], whole_number), []
    return None, words
