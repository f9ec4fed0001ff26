"""The step machine and the judge of dropped updates, by table."""

import pytest

from stepgate.adapters.drops import LASTING, Drops
from stepgate.adapters.torch.steps.machine import Action, Event, StepMachine

WORDS = {
    "batch": [Event.BATCH],
    "model": [Event.MODEL],
    "eval": [Event.EVALUATION, Event.EVALUATED],
    "ops": [Event.OPS],
    "recv": [Event.RECEIVE],
    "back": [Event.BACKWARD, Event.BACKWARD_DONE],
    "hooks": [Event.UPDATED_IN_BACKWARD],
    "write": [Event.WRITE],
    "written": [Event.WRITES_DONE],
    "enter": [Event.ENTER],
    "exit": [Event.EXIT],
    "raise": [Event.ABANDON],
}
MARKS = {
    Action.BEGIN_RUN: "(",
    Action.END_RUN: ")",
    Action.END_STEP: "|",
    Action.END_STEP_LATE: "/",
    Action.FINISH_WRITES: "w",
    Action.JUDGE_UNSEEN: "?",
    Action.JOIN_LAST_STEP: "<",
}

# What the script does, with a number for an optimizer's step, and what each of those leads to.
TABLE = {
    "a plain loop": ("1", "batch model back 1 batch model back 1", ". ( . | . ( . |"),
    "accumulation": ("1", "model back model back 1", "( . )( . |"),
    "evaluation between steps": ("1", "model back 1 eval eval model", "( . | () () ("),
    "a teacher inside a step": ("1", "eval model back 1", "() ( . |"),
    "no module": ("1", "ops back 1 ops back ops back 1", "( . | ( . )( . |"),
    "ops before the model": ("1", "ops model back 1", "( . . |"),
    "a later stage of a pipeline": ("1", "recv model recv model back back 1", "( . . )( . . |"),
    "two optimizers": ("12", "model back 1 2 model back 2 1", "( . . | ( . . |"),
    "a GAN": ("12", "model back 1 model back 2", "( . . )( . |"),
    "one that stays away": ("12", "batch model back 1 batch model back 1", ". ( . . | ( . |"),
    "the same with no loader": ("12", "model back 1 model back 1", "( . . )( . /|"),
    "one that comes now and then": ("1", "model back 1 model back 2", "( . | ( . <"),
    "one that comes on a new batch": ("1", "model back 1 batch model back 2", "( . | . ( . ."),
    "an update with no backward pass": ("1", "1 1", "(| (|"),
    "optimizers that step in backward": ("12", "model back hooks model", "( . ?| ("),
    "no optimizer": ("", "model back write written model", "( . . w| ("),
    "a weight that is not written": ("", "model back write model", "( . . w|("),
    "the same with no module": ("", "ops back write ops", "( . . w/"),
    "a block of two updates": ("1", "enter model back 1 model back 1 exit", "( . . . )( . . |"),
    "a block whose update is unseen": ("1", "enter model back exit", "( . . ?|"),
    "nested blocks": ("1", "enter enter model back 1 exit exit", "( . . . . . |"),
    "a block that raises": ("1", "enter model raise enter model back 1 exit", "( . . . )( . . |"),
}


@pytest.mark.parametrize("case", TABLE)
def test_runs_and_steps_follow_from_what_the_script_does(case):
    optimizers, script, expected = TABLE[case]
    machine, marks = StepMachine(), []
    machine.expected = set(map(int, optimizers))
    for word in script.split():
        events = [Event.UPDATE, Event.UPDATE_DONE] if word.isdigit() else WORDS[word]
        number = int(word) if word.isdigit() else 0
        actions = [each for event in events for each in machine.on(event, number, apart=True)]
        marks.append("".join(MARKS[each] for each in actions) or ".")
    assert " ".join(marks) == expected


@pytest.mark.parametrize(
    ("scales", "first_fault"),
    [
        ([1.0] * 20, LASTING - 1),
        ([1024.0] * 20, LASTING - 1),
        ([2.0 ** (16 - n) for n in range(20)], 16),
        ([2.0 ** (100 - n) for n in range(60)], None),
        (([1.0] * (LASTING - 1) + [None]) * 3, None),
    ],
    ids=["no scale", "a fixed scale", "a collapse", "a search", "streaks that end"],
)
def test_drops_are_a_fault_once_they_last_and_no_lower_scale_is_left(scales, first_fault):
    drops = Drops()
    verdicts = [drops.dropped(n, s) if s else drops.applied() for n, s in enumerate(scales)]
    assert next((step for step, lasted in enumerate(verdicts) if lasted), None) == first_fault
