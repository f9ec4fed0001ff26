"""How a command is declared. Parsing, help, completion and the reference page come from this."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError
from stepgate_common.language.patterns import near_names
from stepgate_server.commands.blocks import Block

if TYPE_CHECKING:
    from stepgate_server.commands.call import Call

GROUPS = (
    "execution",
    "break",
    "inspection",
    "python",
    "explain",
    "many workers",
    "change",
    "console",
)
Handler = Callable[["Call"], Awaitable[Sequence[Block]]]


def whole_number(word: str, least: int = 0) -> int:
    """Read a count. Like every reader of a word, it raises ValueError saying what it takes."""
    digits = word.replace(",", "").replace("_", "")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 16 and int(digits) >= least):
        raise ValueError(f"a whole number from {least}")
    return int(digits)


def positive(word: str) -> int:
    return whole_number(word, 1)


@dataclass(frozen=True)
class Option:
    """A flag. The last spelling names it; with no `value` it is a switch."""

    flags: str
    help: str
    value: str = ""
    read: Callable[[str], Any] = str
    choices: Sequence[str] = ()
    default: Any = None

    @property
    def spellings(self) -> list[str]:
        return self.flags.split()

    @property
    def name(self) -> str:
        return self.spellings[-1].lstrip("-").replace("-", "_")

    @property
    def syntax(self) -> str:
        return f"{', '.join(self.spellings)} {'|'.join(self.choices) or self.value}".strip()


PAGE = Option("--page", "Show this page.", "N", positive)
ALL = Option("--all", "Show everything, with no paging.")
RANK = Option("--rank", "Ask this rank, and not the one in focus.", "N", whole_number)


@dataclass(frozen=True)
class Command:
    name: str
    aliases: Sequence[str]
    group: str
    arguments: str
    """The syntax of what follows the name, such as "[N]"."""
    options: Sequence[Option]
    examples: Sequence[str]
    words: tuple[int, int | None]
    """The fewest and the most words that it takes; None for free text, which may hold a minus."""
    completes: str
    """What its words are: "tensor", "op", "variable", "file", "job", "command" or nothing."""
    handler: Handler
    needs: Sequence[Capability]
    """What the job's workers must offer. Without it the command is refused, and never called."""
    attends: bool
    """False if a program may repeat it to follow a job, without counting as a console there."""
    reads_python: bool
    """Whether `''` is one of its words."""

    @property
    def usage(self) -> str:
        return f"{self.name} {self.arguments}".strip()

    @property
    def paragraphs(self) -> list[str]:
        """The handler's docstring. The first paragraph is the summary."""
        return [" ".join(part.split()) for part in (self.handler.__doc__ or "").split("\n\n")]


COMMANDS: dict[str, Command] = {}


def command(
    names: str,
    group: str,
    arguments: str = "",
    *,
    options: Sequence[Option] = (),
    examples: Sequence[str] = (),
    words: tuple[int, int | None] = (0, 0),
    completes: str = "",
    needs: Sequence[Capability] = (),
    attends: bool = True,
    reads_python: bool = False,
) -> Callable[[Handler], Handler]:
    """Declare a command: its name, then its aliases. The handler's docstring is its help."""

    def declare(handler: Handler) -> Handler:
        name, *aliases = names.split()
        if group not in GROUPS:
            raise ValueError(f"The group of `{name}` must be one of {GROUPS}.")
        if taken := _spellings().keys() & {name, *aliases}:
            raise ValueError(f"Another command is spelled {min(taken)}.")
        syntax = arguments, options, examples, words, completes
        COMMANDS[name] = Command(
            name, aliases, group, *syntax, handler, needs, attends, reads_python
        )
        return handler

    return declare


def by_group() -> list[Command]:
    return sorted(COMMANDS.values(), key=lambda each: GROUPS.index(each.group))


def _spellings() -> dict[str, Command]:
    return {name: each for each in COMMANDS.values() for name in (each.name, *each.aliases)}


def find_command(word: str) -> Command:
    spellings = _spellings()
    if found := spellings.get(word.lower()):
        return found
    near = dict.fromkeys(spellings[name].name for name in near_names(word, list(spellings)))
    hint = f"Did you mean {' or '.join(near)}?" if near else "`help` lists the commands."
    raise StepgateError(f"There is no command {word[:80]!r}. {hint}")
