import pytest

from stepgate_common.language.command_line import split
from stepgate_server.commands.parsing import parse
from stepgate_server.commands.reference import reference
from stepgate_server.commands.table import COMMANDS, find_command
from tests.support.processes import ROOT


def test_the_reference_page_is_current():
    assert (ROOT / "docs" / "commands.md").read_text() == reference(), "run `make docs`"


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_every_command_has_help_and_examples_that_parse(command):
    assert command.paragraphs[0] and command.examples
    for example in command.examples:
        name, *tokens = split(example)
        assert find_command(name) is command
        parse(command, tokens)


def test_no_two_commands_share_a_spelling():
    spellings = [name for each in COMMANDS.values() for name in (each.name, *each.aliases)]
    assert len(spellings) == len(set(spellings))
