"""`stepgate run --debugger`, with launchers that pass only some variables to other machines."""

import shutil
import sys

import pytest

from stepgate_client.launch.remote_ranks import reaching_remote_ranks
from tests.support.processes import BIN, STEPGATE

RUN = [STEPGATE, "run", "--debugger", "127.0.0.1:1", "--"]
SHOW = "import os; print(*map(os.environ.get, ['STEPGATE_ADDRESS', 'STEPGATE_TOKEN', 'MINE']))"
OMPI_INFO = shutil.which("ompi_info")
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}


@pytest.mark.skipif(not OMPI_INFO, reason="Open MPI is not on the PATH")
@pytest.mark.parametrize("listed", [False, True])
def test_open_mpi_gives_a_remote_rank_our_variables_and_the_users(lab, tmp_path, listed):
    # As ssh does, this starts Open MPI's daemon in an empty environment.
    agent = tmp_path / "agent"
    agent.write_text(
        '#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done; shift\necho "$@" >"$0.log"\n'
        'exec env -i PATH="$PATH" HOME="$HOME" bash -c "$*"'
    )
    agent.chmod(0o700)
    env = {"PRTE_MCA_plm_ssh_agent": agent, "OMPI_MCA_plm_rsh_agent": agent, **AS_ROOT}
    env |= {"STEPGATE_TOKEN": "hush", "MINE": "mine"}
    env |= {"OMPI_MCA_mca_base_env_list": "MINE"} if listed else {}
    mpirun = [
        OMPI_INFO.replace("ompi_info", "mpirun"),
        "--host",
        "127.0.0.2",
        *["-x", "MINE"] * (not listed),
    ]
    process = lab.start(*RUN, *mpirun, "-n", 1, sys.executable, "-c", SHOW, env=env)
    assert process.finish() == "127.0.0.1:1 hush mine\n"
    assert "hush" not in (tmp_path / "agent.log").read_text()


def test_mpichs_command_is_left_as_it_is():
    command = [str(BIN / "mpiexec"), "-n", "2", "python", "train.py"]
    assert reaching_remote_ranks(command, "127.0.0.1:1")[0] == command


@pytest.mark.stacks
def test_deepspeed_exports_our_variables_and_the_users_but_no_token(lab, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\n")
    (tmp_path / ".deepspeed_env").write_text("MINE=mine")
    (tmp_path / "show.py").write_text(SHOW)
    flags = ["-H", "hosts", "--force_multi", "--no_ssh_check", "--master_addr", "127.0.0.1"]
    command = ["deepspeed", *flags, "--launcher", "mpich", "show.py"]
    process = lab.start(*RUN, *command, cwd=tmp_path, env={"STEPGATE_TOKEN": "hush"})
    process.wait()
    [started] = [line for line in process.stdout.splitlines() if "cmd = " in line]
    assert "STEPGATE_ADDRESS=127.0.0.1:1" in started and "MINE=mine" in started
    assert "hush" not in started and "Set STEPGATE_TOKEN_FILE" in process.stderr


def test_a_script_that_starts_deepspeed_is_told_what_to_add(lab, tmp_path):
    script = tmp_path / "train.sh"
    script.write_text("echo deepspeed --hostfile hosts train.py")
    process = lab.start(*RUN, "bash", script)
    assert process.finish() == "deepspeed --hostfile hosts train.py\n"
    assert ".deepspeed_env has these lines:\n  STEPGATE_ADDRESS=127.0.0.1:1" in process.stderr
