"""The tests that an older PyTorch cannot run, each with the release from which it can."""

import re
from importlib.metadata import version

NEEDS = [
    ((2, 10), "a device written in Python", r"test_device\.py|test_a_summary_taken_in_place"),
    ((2, 10), "a device written in Python", r"test_rows.*-device]"),
    ((2, 8), "FSDP2 on a CPU", r"\[fsdp[]_]|fsdp2|hsdp|stacks.*\[checkpointed"),
    (
        (2, 8),
        "FSDP2 on a CPU",
        r"another(s|_ranks)_shard|sharded_weights_can_still|layers_all_gather|skips_a_",
    ),
    ((2, 8), "a working Inductor in conda-forge", r"stacks.*\[inductor"),
    ((2, 10), "this schedule on gloo", r"gpipe|one_f_one_b|zero_bubble"),
    ((2, 10), "gloo's Flight Recorder on", r"_named\[(behind_polling|before_training)|armed1-0"),
    ((2, 9), "a change to gloo's timeout", r"hold_outlasts_the|cut_off_in_a_hold"),
]


def lacking(test):
    """Return what the installed PyTorch lacks for a test's id; "" if nothing."""
    installed = tuple(map(int, version("torch").split(".")[:2]))
    lacks = (what for since, what, tests in NEEDS if installed < since and re.search(tests, test))
    return next(lacks, "")
