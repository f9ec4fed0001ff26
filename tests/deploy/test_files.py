"""What can be checked of deploy/ with no container engine, cluster or scheduler."""

import copy
import shutil
import subprocess
import sys

import pytest
import typer
import yaml
from kubernetes_validate import ValidationError, validate

from stepgate_client import Client
from stepgate_client.cli import app
from tests.support.processes import ROOT

DEPLOY = ROOT / "deploy"
KUBERNETES_VERSION = "1.33"
MANIFESTS = {
    manifest["kind"]: manifest
    for file in (DEPLOY / "kubernetes").iterdir()
    for manifest in yaml.safe_load_all(file.read_text())
}
# Starts two tasks as Slurm's own srun would, and fails if either does.
SRUN = """#!/usr/bin/env bash
export SLURM_STEP_ID=0 SLURM_NTASKS=2
SLURM_PROCID=1 "$@" & SLURM_PROCID=0 "$@" && wait $!
"""


def pod(kind):
    return MANIFESTS[kind]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    "kind", ["Deployment", "Job", "PersistentVolumeClaim", "Secret", "Service"]
)
def test_a_manifest_fits_the_schema_and_a_misspelt_one_does_not(kind):
    validate(MANIFESTS[kind], KUBERNETES_VERSION, strict=True)
    misspelt = copy.deepcopy(MANIFESTS[kind])
    misspelt["metadata"]["lables"] = {}
    with pytest.raises(ValidationError):
        validate(misspelt, KUBERNETES_VERSION, strict=True)


def test_every_command_has_only_flags_that_exist():
    last_line = (DEPLOY / "Dockerfile").read_text().splitlines()[-1]
    commands = [pod(kind)["containers"][0]["command"] for kind in ("Deployment", "Job")]
    for program, name, *arguments in [*commands, yaml.safe_load(last_line.removeprefix("CMD "))]:
        subcommand = typer.main.get_command(app).commands[name]
        assert subcommand.make_context(program, arguments).params


def test_workers_are_given_only_their_own_token():
    (volume,) = pod("Job")["volumes"]
    assert [item["key"] for item in volume["secret"]["items"]] == ["worker.token"]
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    del services["server"]
    assert [service["secrets"] for service in services.values()] == [["worker-token"]] * 4


def test_compose_accepts_its_file(lab):
    for compose in (["docker", "compose"], ["docker-compose"]):
        probe = shutil.which(compose[0]) and subprocess.run(
            [*compose, "version"], capture_output=True
        )
        if probe and probe.returncode == 0:
            break
    else:
        pytest.skip("Docker Compose is not installed")
    tokens = {"CONSOLE_TOKEN": "a", "WORKER_TOKEN": "b"}
    config = lab.start(*compose, "--file", DEPLOY / "compose.yaml", "config", env=tokens).finish()
    services = yaml.safe_load(config)["services"].values()
    ranks = [service["environment"].get("STEPGATE_RANK") for service in services]
    assert ranks == [None, "0", "1", "2", "3"]


def test_the_slurm_script_records_a_job_under_a_stand_in_for_srun(lab, tmp_path):
    srun = tmp_path / "srun"
    srun.write_text(SRUN)
    srun.chmod(0o755)
    script = ['PATH="$PWD:$PATH" exec bash "$@"', "-", DEPLOY / "slurm.sbatch"]
    command = [sys.executable, ROOT / "examples" / "linear.py"]
    env = {"SLURM_JOB_ID": 7, "LISTEN_HOST": "127.0.0.1"}

    said = lab.start("bash", "-c", *script, *command, env=env, cwd=tmp_path).finish()

    assert said.count("Learned") == 2 and "stepgate attach 127.0.0.1:" in said
    with Client.open(str(tmp_path / "stepgate-7" / "recording")) as past:
        jobs = past.execute("jobs")["jobs"]
    # With no collective between them, each task is a job of its own.
    assert [(row["world_size"], row["step"]) for row in jobs] == [(1, 100)] * 2
