"""Print docs/commands.md from the commands' declarations: `make docs`."""

from itertools import groupby

from stepgate_server.commands.table import Command, by_group

_OPENING = """\
# Commands

`make docs` writes this page from the commands' declarations; `help COMMAND` shows the same text.
Commands and flags may be typed in any letter case. [The console](console.md) covers redirection
and `--json`; [expressions](expressions.md) covers conditions, `eval` and `set`.
"""


def reference() -> str:
    groups = [(name, list(each)) for name, each in groupby(by_group(), key=lambda c: c.group)]
    lines = [_OPENING, "| group | commands |", "|---|---|"]
    for group, commands in groups:
        lines.append(f"| {group} | {', '.join(f'[{c.name}](#{c.name})' for c in commands)} |")
    for group, commands in groups:
        lines += ["", f"## Group: {group}"]
        for command in commands:
            lines += _section(command)
    return "\n".join(lines) + "\n"


def _section(command: Command) -> list[str]:
    aliases = ", ".join(f"`{alias}`" for alias in command.aliases)
    lines = [
        "",
        f"### {command.name}",
        "",
        f"`{command.usage}`" + f" (also {aliases})" * bool(aliases),
    ]
    for paragraph in command.paragraphs:
        lines += ["", paragraph]
    if command.options:
        lines += ["", "| option | meaning |", "|---|---|"]
        for option in command.options:
            syntax = option.syntax.replace("|", "\\|")
            lines.append(f"| `{syntax}` | {option.help} |")
    return [*lines, "", "```text", *command.examples, "```"]


if __name__ == "__main__":
    print(reference(), end="")
