"""Commands about the console itself."""

import platform
import textwrap
from importlib.metadata import version as installed

from stepgate_common.errors import StepgateError
from stepgate_server.commands.blocks import Block, record, table, text
from stepgate_server.commands.call import SETTINGS, Call
from stepgate_server.commands.parsing import read_word
from stepgate_server.commands.table import GROUPS, by_group, command, find_command, whole_number


@command(
    "help h ?",
    "console",
    "[COMMAND]",
    examples=["help", "help break"],
    words=(0, 1),
    completes="command",
)
async def help_(call: Call) -> list[Block]:
    """List the commands, or explain one."""
    if not call.words:
        rows = [
            {"group": group, "commands": " ".join(c.name for c in by_group() if c.group == group)}
            for group in GROUPS
        ]
        start = (
            "To find a NaN: `run -f has_inf_or_nan`, then `why`.\n"
            "`help COMMAND` explains one, with examples. Tab completes names."
        )
        return [table("groups", rows, ["group", "commands"]), text(start)]
    found = find_command(call.words[0])
    about = {"usage": found.usage, "aliases": ", ".join(found.aliases), "name": found.name}
    paragraphs = [textwrap.fill(each, max(20, min(call.columns, 100))) for each in found.paragraphs]
    blocks = [record("about", about, hidden=["name"]), text("\n".join(paragraphs), "description")]
    if found.options:
        options = [{"option": each.syntax, "meaning": each.help} for each in found.options]
        blocks.append(table("options", options, ["option", "meaning"]))
    blocks.append(table("examples", [{"example": each} for each in found.examples], ["example"]))
    return blocks


@command(
    "config cfg",
    "console",
    "[show | set NAME VALUE]",
    examples=["config", "config set page_size 100"],
    words=(0, 3),
    completes="setting",
)
async def config(call: Call) -> list[Block]:
    """Show or change this console's settings."""
    words = [word.lower() for word in call.words]
    if len(words) == 3 and words[0] == "set":
        if words[1] not in SETTINGS:
            raise StepgateError(f"There is no setting {words[1]!r}, only {', '.join(SETTINGS)}.")
        call.context.settings[words[1]] = str(read_word(words[1], words[2], whole_number))
    elif words not in ([], ["show"]):
        raise StepgateError("Usage: config [show | set NAME VALUE]")
    rows = [
        {"name": name, "value": call.setting(name), "meaning": meaning}
        for name, (_, meaning) in SETTINGS.items()
    ]
    return [table("settings", rows, ["name", "value", "meaning"])]


@command("version ver", "console", examples=["version"])
async def version(call: Call) -> list[Block]:
    """Show the versions that the server runs."""
    versions = {name: installed(name) for name in ("stepgate", "numpy", "grpcio")}
    return [record("version", {**versions, "python": platform.python_version()})]


@command("exit quit q", "console", examples=["exit"])
async def exit_(call: Call) -> list[Block]:
    """Leave the console. The job stays as it is: a held job stays held, until `detach`."""
    return []
