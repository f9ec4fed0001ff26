"""Getting our variables to the ranks that a launcher starts on other machines.

MPICH, Intel MPI and srun pass on the whole environment. Open MPI and DeepSpeed must be asked.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from stepgate_client.launch.messages import remark
from stepgate_client.launch.process import breakpoint_variables, job_environment
from stepgate_client.launch.process_facts import SHELLS
from stepgate_common.transport.access import TOKEN, TOKEN_FILE

MAX_FILE_BYTES = 1 << 20
VERSION_SECONDS = 10.0
_OF_ONE_PROCESS = ("STEPGATE_RANK", "STEPGATE_WORLD_SIZE", "STEPGATE_BOOTSTRAP_WARNED")
_MPIRUN = re.compile(r"(mpirun|mpiexec|orterun)(\.openmpi)?")
_ENV_LIST = "mca_base_env_list"
_ENV_LIST_SET = re.compile(rf"^\s*{_ENV_LIST}\s*=", re.MULTILINE)
_PARAMETER_FILES = ("-tune", "--tune", "-am", "--am", "mca_base_param_files")
_DEEPSPEED = ("deepspeed", "ds", "deepspeed.pt")
_DEEPSPEED_HOSTS = "/job/hostfile"


def reaching_remote_ranks(command: Sequence[str], address: str) -> tuple[list[str], dict[str, str]]:
    """Returns the command to run and its environment, or says what the user has to add."""
    command, environment = list(command), job_environment(address) | breakpoint_variables()
    ours = (name for name in environment if name.startswith("STEPGATE_"))
    names = sorted(name for name in ours if name not in _OF_ONE_PROCESS)
    if _is_open_mpi(command[0]):
        command = _for_open_mpi(command, environment, [*names, "PYTHONPATH"])
    elif os.path.basename(command[0]) in _DEEPSPEED:
        if _names_hosts(command):
            _for_deepspeed(environment, names)
    else:
        _advise_on_wrapper(command, environment, names)
    return command, environment


def _is_open_mpi(word: str) -> bool:
    if _MPIRUN.fullmatch(os.path.basename(word)):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            said = subprocess.run(
                [word, "--version"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=VERSION_SECONDS,
            )
            return b"open-mpi" in said.stdout + said.stderr or b"Open MPI" in said.stdout
    return False


def _for_open_mpi(command: list[str], environment: dict[str, str], names: list[str]) -> list[str]:
    """A bare name takes its value from the environment, so none appears on a command line."""
    if any(word.startswith("PYTHONPATH=") for word in command):
        remark(
            f"the command sets its own PYTHONPATH. Put {_bootstrap(environment)} at the front of "
            "that, or no rank will attach."
        )
    # Open MPI refuses to start if it is given both -x and a list.
    if _has_list_elsewhere(command):
        remark(
            f"ranks on other machines attach only if your {_ENV_LIST} or -x has: {' '.join(names)}"
        )
        return command
    if listed := environment.get(f"OMPI_MCA_{_ENV_LIST}"):
        delimiter = environment.get(f"OMPI_MCA_{_ENV_LIST}_delimiter", ";")
        theirs = listed.split(delimiter)
        environment[f"OMPI_MCA_{_ENV_LIST}"] = delimiter.join(theirs + _missing(names, theirs))
        return command
    theirs = [word for flag, word in pairwise(command) if flag == "-x"]
    flags = [word for name in _missing(names, theirs) for word in ("-x", name)]
    # A colon begins another program, with options of its own.
    rest = [each for word in command[1:] for each in (word, *flags * (word == ":"))]
    return [command[0], *flags, *rest]


def _missing(names: list[str], settings: list[str]) -> list[str]:
    given = {setting.partition("=")[0] for setting in settings}
    return [name for name in names if name not in given]


def _has_list_elsewhere(command: list[str]) -> bool:
    """Whether the user's list may be in a flag or a file, where we cannot add to it."""
    prefix = Path(os.path.realpath(shutil.which(command[0]) or command[0])).parent.parent
    system = ("/etc/openmpi", prefix / "etc")
    files = ["~/.openmpi/mca-params.conf", *(f"{etc}/openmpi-mca-params.conf" for etc in system)]
    return (
        any(word in (_ENV_LIST, "--app", *_PARAMETER_FILES) for word in command)
        or "OMPI_MCA_mca_base_param_files" in os.environ
        or any(_ENV_LIST_SET.search(_text_of(os.path.expanduser(file))) for file in files)
    )


def _names_hosts(words: Sequence[str]) -> bool:
    flags = ("-H", "--hostfile", "--force_multi")
    return os.path.isfile(_DEEPSPEED_HOSTS) or any(word.startswith(flags) for word in words)


def _for_deepspeed(environment: dict[str, str], names: list[str]) -> None:
    """Gives DeepSpeed a copy of the user's own variables' files, with ours added.

    It forwards PYTHONPATH by itself. It logs every value, and puts each on a command line.
    """
    _warn_of_token(names)
    lines = [f"{name}={environment[name]}" for name in names if name != TOKEN]
    for folder in (os.path.expanduser("~"), "."):
        file = os.path.join(folder, environment.get("DS_ENV_FILE", ".deepspeed_env"))
        lines += _text_of(file).splitlines()
    front = f"PYTHONPATH={_bootstrap(environment)}{os.pathsep}"
    lines = [front + line[11:] if line.startswith("PYTHONPATH=") else line for line in lines]
    try:
        # The file has no name. It lasts as long as this process, which is about to be the command.
        with tempfile.TemporaryFile() as copy:
            copy.write(os.fsencode("".join(f"{line}\n" for line in lines)))
            copy.flush()
            descriptor = os.dup(copy.fileno())
        os.set_inheritable(descriptor, True)
        os.stat(path := f"/proc/{os.getpid()}/fd/{descriptor}")
        environment["DS_ENV_FILE"] = path
    except OSError:
        _advise_on_deepspeed(environment, names)


def _advise_on_wrapper(command: list[str], environment: dict[str, str], names: list[str]) -> None:
    """A launcher behind a script or another program is the user's to change."""
    text = " ".join(command)
    scripts = command[1:3] if os.path.basename(command[0]) in SHELLS else []
    first = _text_of(shutil.which(command[0]) or "")
    if first.startswith("#!") and first.partition("\n")[0].replace("/", " ").split()[-1] in SHELLS:
        text += f"\n{first}"
    text += "".join(f"\n{_text_of(script)}" for script in scripts)
    words = re.findall(r"[\w./-]+", re.sub(r"(?m)^\s*#.*", "", text))
    if "STEPGATE_ADDRESS" in words:
        return
    if any(os.path.basename(word) == "deepspeed" for word in words) and _names_hosts(words):
        files = ("~/.deepspeed_env", ".deepspeed_env", environment.get("DS_ENV_FILE", ""))
        if not any("STEPGATE_ADDRESS" in _text_of(os.path.expanduser(file)) for file in files):
            _warn_of_token(names)
            _advise_on_deepspeed(environment, names)
    # Only the mpirun on the PATH is asked for its version: a script's words are not ours to run.
    elif any(_MPIRUN.fullmatch(os.path.basename(w)) for w in words) and _is_open_mpi("mpirun"):
        flags = " ".join(f"-x {name}" for name in [*names, "PYTHONPATH"])
        remark(f"ranks on other machines attach only if mpirun is given: {flags}")


def _advise_on_deepspeed(environment: dict[str, str], names: list[str]) -> None:
    lines = "".join(f"\n  {name}={environment[name]}" for name in names if name != TOKEN)
    remark(f"ranks on other machines attach only if .deepspeed_env has these lines:{lines}")


def _warn_of_token(names: list[str]) -> None:
    if TOKEN in names and TOKEN_FILE not in names:
        remark(
            f"DeepSpeed would show {TOKEN} on a command line, so ranks on other machines do not "
            f"get it. Set {TOKEN_FILE} to a file that every machine can read."
        )


def _bootstrap(environment: dict[str, str]) -> str:
    return environment["PYTHONPATH"].partition(os.pathsep)[0]


def _text_of(path: str) -> str:
    """The start of a plain file, or nothing."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.fsdecode(file.read(MAX_FILE_BYTES))
    return ""
