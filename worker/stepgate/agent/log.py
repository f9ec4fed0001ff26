"""The agent's few messages, on the `stepgate` logger. With no handler set they go to stderr."""

import logging

_logger = logging.getLogger("stepgate")


def warn(message: str) -> None:
    _logger.warning("stepgate: %s", message)
