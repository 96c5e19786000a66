"""Writes to a terminal, or to a pipe whose reader may have gone."""

import contextlib
import os
import shutil
import sys


def show(message: str, transient: bool = False) -> None:
    """Prints a message. On a terminal, the next one overwrites a `transient` one."""
    try:
        if sys.stdout.isatty():
            message = message[: shutil.get_terminal_size((120, 1)).columns - 1] if transient else message
            print(f"\r\033[K{message}", end="" if transient else "\n", flush=True)
        else:
            print(message, flush=True)
    except OSError:
        close_output()
        raise


def close_output() -> None:
    """Silences stdout after its reader has gone, or Python would complain again at the exit."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
