"""What a worker can do. Commands declare what they need, and workers what they offer."""

from stepgate_common.frame import Word


class Capability(Word):
    """These are on the wire, in a worker's hello."""

    MOVE = "move"
    BREAK = "break"
    HEALTH_CHECKS = "health_checks"
    EPOCHS = "epochs"
    STACKS = "stacks"
    SET = "set"
    SKIP = "skip"
    SAVE = "save"
    ABORT = "abort"
    REWIND = "rewind"
    HISTORY = "history"
    PYTHON = "python"
