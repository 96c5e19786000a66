"""Defines the failures that get a short message in the place of a traceback."""

import contextlib
import sys
from collections.abc import Iterator


class UsageError(ValueError):
    """Reports a bad flag, env or run folder. The message names the cause and the cure."""


class SaveError(OSError):
    """Reports that the run folder could not be written."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def no_exit_by_the_env() -> Iterator[None]:
    """Turns an env's call of `sys.exit` into an error, whatever status it gives."""
    try:
        yield
    except SystemExit as stop:
        raise RuntimeError(f"the env called sys.exit({stop.code!r})") from stop
