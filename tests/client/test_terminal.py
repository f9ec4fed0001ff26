"""The interactive console, in a pseudo-terminal."""

import re
import signal

import pytest

from stepgate_client import Client
from stepgate_client.api.embedded import embedded_server
from tests.client.programs import ENDLESS, LINEAR, SECONDS, STEPGATE, Terminal, serving, started

CTRL_C, CTRL_D, CTRL_R, CTRL_U = "\x03", "\x04", "\x12", "\x15"


@pytest.fixture
def address():
    """A server with one held job that never finishes."""
    with embedded_server() as address, started(*LINEAR, *ENDLESS, "--debugger", address):
        with Client(address) as client:
            client.execute("wait", timeout=SECONDS)
        yield address


def test_completion_history_notices_and_leaving(address):
    with Terminal(*STEPGATE, "attach", address) as terminal, Client(address) as other:
        terminal.shows(r"Held .*step 0")
        terminal.enter("step 2")
        terminal.prompts()
        terminal.send("breakp\t")
        terminal.prompts("breakpoints")
        terminal.send(f"{CTRL_U}pt predi\t")
        terminal.shows("pt prediction")

        # Another console's move is shown above the line, and this one can go on from there.
        terminal.send(f"{CTRL_U}ste")
        other.execute("step")
        terminal.shows(r"Held .*step 3")
        terminal.prompts("ste")
        terminal.send(f"{CTRL_U}{CTRL_R}ep 2\r")
        terminal.shows(r"Held .*step 5")
        terminal.prompts()
        terminal.until(lambda: "step 5" in terminal.screen.display[-1])

        terminal.send(CTRL_D)
        assert terminal.exit_status() == 0
        assert terminal.text.count("Held") == 4
        assert "stays held" in terminal.text
        assert "step 5" in other.execute("wait --timeout 0").status


def test_the_bottom_line_follows_a_running_job(address):
    def follows(terminal):
        steps = set()

        def has_changed():
            steps.update(re.findall(r"running.*step (\d+)", terminal.screen.display[-1]))
            return len(steps) > 2

        terminal.until(has_changed)

    with Terminal(*STEPGATE, "attach", address) as first:
        first.enter("continue")
        follows(first)
        with Terminal(*STEPGATE, "attach", address) as at_its_prompt:
            follows(at_its_prompt)
        first.send(CTRL_C)
        first.shows(r"(?s)continue.*Held")
        first.prompts()
        first.until(lambda: "held" in first.screen.display[-1])
        assert sum("running" in row for row in first.screen.display) == 0


def test_ctrl_c_pauses_and_a_second_offers_to_end_the_job(address):
    with Terminal(*STEPGATE, "attach", address) as terminal, Client(address) as other:
        notices = other.notices(timeout=SECONDS)
        terminal.enter("continue")
        assert any(notice.event == "resumed" for notice in notices)
        terminal.send(CTRL_C)
        terminal.shows(r"(?s)continue.*Held")
        terminal.prompts()
        terminal.send(CTRL_C)
        terminal.prompts(prompt="End the job? [y/N]")
        terminal.send("y\r")
        assert any(notice.event == "ended" for notice in notices)


def test_a_narrow_window_with_no_color(address):
    with Terminal(*STEPGATE, "attach", address, columns=32, NO_COLOR="1") as terminal:
        for line in ("step", "workers", "pt weights -s", "nonsense"):
            terminal.enter(line)
        terminal.prompts()
        assert "weights:0" in terminal.history and "…" not in terminal.history
        rows = terminal.screen.buffer.values()
        assert {cell.fg for row in rows for cell in row.values()} == {"default"}


def test_the_console_outlives_a_restart_of_the_server():
    with serving() as (server, address), Terminal(*STEPGATE, "attach", address) as terminal:
        terminal.prompts()
        server.kill()
        terminal.shows("Lost the server")
        terminal.enter("jobs")
        terminal.shows("No Stepgate server answers")
        with serving(address):
            terminal.shows("The server is back")
            terminal.enter("help step")
            terminal.shows(r"(?si)help step.*usage")


@pytest.mark.parametrize("stop", [lambda t: t.send(CTRL_C), lambda t: t.child.kill(signal.SIGTERM)])
def test_a_server_with_a_prompt_stops_and_restores_the_terminal(stop):
    with Terminal(*STEPGATE, "serve", "--listen", "127.0.0.1:0") as terminal:
        terminal.prompts()
        assert not terminal.is_cooked()
        stop(terminal)
        assert terminal.exit_status() == 0
        assert terminal.is_cooked()


def test_in_the_scripts_terminal_ctrl_c_pauses_and_after_exit_it_interrupts():
    with Terminal(*LINEAR, *ENDLESS, "--debug") as terminal:
        terminal.enter("detach")
        terminal.prompts()
        terminal.until(lambda: "running" in terminal.screen.display[-1])
        terminal.child.kill(signal.SIGINT)
        terminal.send(CTRL_C)
        terminal.shows(r"(?s)detach.*Held")
        terminal.enter("exit")
        terminal.shows("The script trains on")
        terminal.until(lambda: terminal.send(CTRL_C) and "KeyboardInterrupt" in terminal.text)


def test_the_terminal_is_restored_when_the_script_ends_under_the_prompt():
    with Terminal(*LINEAR, "--debug") as terminal:
        terminal.enter("detach")
        assert terminal.exit_status() == 0
        assert "Learned y = 2.00" in terminal.text
        assert terminal.is_cooked()
