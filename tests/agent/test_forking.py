import sys

from tests.support.fixtures import FIXTURES


def test_a_job_that_forks_has_no_notice_of_grpcs_in_its_log_or_its_environment(lab, monkeypatch):
    monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
    job = lab.start("stepgate", "check", "--", sys.executable, FIXTURES / "forks.py")
    assert job.finish().splitlines() == ["None None"] * 20
    assert "20 steps" in job.stderr and "fork" not in job.stderr.replace("forks", "")
