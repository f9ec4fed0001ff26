"""`tf.logging`: the standard logger named "tensorflow", which scripts also configure by name."""

import collections
import logging
import sys
from typing import Any

DEBUG, INFO, WARN = logging.DEBUG, logging.INFO, logging.WARNING
ERROR, FATAL = logging.ERROR, logging.CRITICAL

_calls: collections.Counter[tuple[str, int]] = collections.Counter()


def get_logger() -> logging.Logger:
    """Return the logger, which writes to stderr unless the script has set up logging itself."""
    logger = logging.getLogger("tensorflow")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
        logger.addHandler(handler)
    return logger


def set_verbosity(v: int | str) -> None:
    get_logger().setLevel(v)


def get_verbosity() -> int:
    return get_logger().getEffectiveLevel()


def log(level: int, msg: object, *args: Any, **kwargs: Any) -> None:
    get_logger().log(level, msg, *args, **kwargs)


def debug(msg: object, *args: Any, **kwargs: Any) -> None:
    log(DEBUG, msg, *args, **kwargs)


def info(msg: object, *args: Any, **kwargs: Any) -> None:
    log(INFO, msg, *args, **kwargs)


def warning(msg: object, *args: Any, **kwargs: Any) -> None:
    log(WARN, msg, *args, **kwargs)


def error(msg: object, *args: Any, **kwargs: Any) -> None:
    log(ERROR, msg, *args, **kwargs)


def fatal(msg: object, *args: Any, **kwargs: Any) -> None:
    log(FATAL, msg, *args, **kwargs)


def log_if(level: int, msg: object, condition: object, *args: Any) -> None:
    if condition:
        log(level, msg, *args)


def _earlier_calls() -> int:
    """Count the calls made so far from the line that called our caller."""
    frame = sys._getframe(2)
    site = (frame.f_code.co_filename, frame.f_lineno)
    _calls[site] += 1
    return _calls[site] - 1


def log_every_n(level: int, msg: object, n: int, *args: Any) -> None:
    log_if(level, msg, _earlier_calls() % n == 0, *args)


def log_first_n(level: int, msg: object, n: int, *args: Any) -> None:
    log_if(level, msg, _earlier_calls() < n, *args)


def flush() -> None:
    for handler in get_logger().handlers:
        handler.flush()
