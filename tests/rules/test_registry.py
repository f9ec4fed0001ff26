"""What every rule gets from its declaration, and what none may do."""

from dataclasses import replace

import pytest

from stepgate_common.findings import identity
from stepgate_common.inspection.display import finding_row
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_server.core.overview import job_info
from stepgate_server.rules import registry
from stepgate_server.rules.reference import with_table
from stepgate_server.rules.registry import KINDS, RULES, Kind, Severity, rule
from tests.rules.scene import CLOSED, HANG_SECONDS
from tests.support.processes import ROOT


@pytest.fixture(autouse=True)
def declarations_are_undone():
    kinds, rules = dict(KINDS), dict(RULES)
    yield
    for table, before in ((KINDS, kinds), (RULES, rules)):
        table.clear()
        table.update(before)


def test_the_manual_lists_every_kind():
    page = (ROOT / "docs" / "findings.md").read_text()
    assert with_table(page) == page, "run `make docs`"
    rule(Kind("new_kind", Severity.WARNING, "something new"))(lambda facts: [])
    assert "| `new_kind` | warning | something new |" in with_table(page)


def test_a_declaration_gives_the_severity_the_order_and_the_cause(scene):
    def always(kind, step):
        rule(kind)(lambda facts: [Finding(kind=kind.name, step=step)])

    always(Kind("odd", Severity.WARNING, ""), 0)
    always(Kind("slow", Severity.WASTEFUL, ""), 1)
    always(Kind("effect", Severity.HARMFUL, "", order=2, as_effect="it spread at step {step}"), 4)
    always(Kind("cause", Severity.HARMFUL, "", order=1, explains=lambda *_: True), 4)
    job = scene(1)
    job.train(3)
    assert [(f.kind, f.consequences) for f in job.findings()] == [
        ("cause", ["it spread at step 4"]),
        ("slow", []),
    ]
    assert [warning.kind for warning in job.job.warnings] == ["odd"]


@pytest.mark.parametrize(
    ("ignores", "listed"),
    [
        ([], [("a", 2)]),
        (["stale_gradients"], [("a", 0), ("b", 0), ("w", 0)]),
        (["stale_gradients:a"], [("a", 0), ("b", 1)]),
        (["replica_divergence"], [("a", 1), ("w", 0)]),
    ],
)
def test_an_ignored_finding_is_neither_cause_nor_consequence(scene, ignores, listed):
    job = scene(2, ignores=ignores)
    for weight in "ab":
        job.report(0, "stale_gradients", subject=weight)
    job.train(4, weights=lambda rank, step: {"w": rank})
    assert [(each.subject, len(each.consequences)) for each in job.findings()] == listed


def test_two_rules_cannot_share_a_kind():
    with pytest.raises(ValueError, match="hang"):
        rule(replace(KINDS["hang"]))(lambda facts: [])


def test_a_rule_that_fails_stops_no_other_and_is_not_called_clean(scene):
    rule(Kind("broken", Severity.WASTEFUL, ""))(lambda facts: 1 / 0)
    job = scene(1)
    job.failures_expected = True
    job.fail(0, "KeyError: 'label'")
    assert job.verdict() == [("exception", 0, 0)]
    assert any("rule for broken failed" in each for each in job_info(job.job).unseen)


def test_a_kind_that_only_the_workers_know_is_passed_on(scene):
    job = scene(2)
    job.report(1, "from_the_future", message="Something is wrong.")
    assert job.verdict() == [("from_the_future", 1, 0)]


def state_of(job):
    parts = [vars(job)]
    for worker in job.workers.values():
        parts += [vars(worker), vars(worker.history)]
    return repr(parts)


def watch_for_changes(changed):
    def watched(kinds, make):
        def run(facts, found):
            before = state_of(facts.job)
            findings = found(facts)
            if state_of(facts.job) != before:
                changed.add(kinds)
            return findings

        return lambda: lambda facts, found=make(): run(facts, found)  # noqa: B008

    RULES.update({kinds: watched(kinds, make) for kinds, make in registry.RULES.items()})


def test_no_rule_changes_the_job_and_one_that_does_is_caught(scene):
    def meddle(facts):
        facts.job.workers[0].status.dropped += 1
        return []

    rule(Kind("meddling", Severity.WARNING, ""))(meddle)
    watch_for_changes(changed := set())
    job = scene(3)
    job.train(30, lambda r, s: {"w": r}, lambda r, s: s, lambda r, s: 0.002 + 0.1 * (r == 1))
    for kind in ("non_finite", "not_updated", "stale_gradients", "workers_alike"):
        job.report(0, kind, subject="w")
    job.enter([0, 1])
    job.wait(4 * HANG_SECONDS)
    job.fail(0, CLOSED)
    assert {"replica_divergence", "non_finite", "duplicate_data"} <= {
        f.kind for f in job.findings()
    }
    assert changed == {("meddling",)}


def test_a_finding_and_its_row_have_one_identity():
    first = Finding(kind="not_updated", rank=0, step=0, subject="w")
    same = Finding(kind="not_updated", rank=0, step=0, subject="w", consequences=["more"])
    others = [
        Finding(kind="not_updated", step=0, subject="w"),
        Finding(kind="not_updated", rank=0, step=0, subject="b"),
        Finding(kind="not_updated", rank=0, step=0, subject="w", attempt=1),
        Finding(kind="not_updated", rank=0, step=0, subject="w", warning=True),
    ]
    assert identity(first) == identity(same) == identity(finding_row(same))
    assert len({identity(each) for each in (first, *others)}) == 5
    assert all(identity(each) == identity(finding_row(each)) for each in others)
    assert identity(Finding(kind="hang", subject="a")) == identity(Finding(kind="hang"))
