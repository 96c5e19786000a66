"""Runs a script as a command: parses its flags, and turns a failure into a message and an exit status."""

import contextlib
import gc
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import SaveError, UsageError
from ..flags.declared import BaseArgs, spelled
from ..flags.parsing import parse_flags
from ..machine import jobs, stops, terminal

SIZES = "num_envs", "num_steps", "num_seeds", "batch_size", "buffer_size", "hidden_sizes", "eval_envs"


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)))


def report_error(error: BaseException, cls: type[BaseArgs]) -> int:
    """Prints what the user needs to know, and returns the exit status."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    if isinstance(error, SystemExit):
        print(error.code, file=sys.stderr)
        return 1
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    heading = f"error{jobs.place_in_job}:"
    if isinstance(error, UsageError | FloatingPointError | SaveError):
        print(heading, error, file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    if is_out_of_memory(error) or is_out_of_memory(error.__cause__):
        flags = ", ".join(spelled(name) for name in SIZES if hasattr(cls, name))
        print(
            heading, f"out of memory ({(error.__cause__ or error)!s:.200}); lower {flags}.", file=sys.stderr
        )
        return 1
    if type(error) is RuntimeError and error.__cause__:  # from an actor: the env's own error comes last
        print(f"{heading} {error}:", file=sys.stderr)
        traceback.print_exception(error.__cause__)
        return 1
    traceback.print_exception(error)
    if jobs.place_in_job:
        print(heading, "see above. A lost connection means that another process has failed.", file=sys.stderr)
    return 1


def leave_on_ctrl_c(ignored: Any) -> None:
    """Exits on a Ctrl-C that Python would ignore, as it does in JAX's callback for garbage collection."""
    if isinstance(ignored.exc_value, KeyboardInterrupt):
        os._exit(128 + signal.SIGINT)
    sys.__unraisablehook__(ignored)


def cli[Args: BaseArgs](
    main: Callable[[Args], object],
    cls: type[Args],
    defaults: Mapping[str, Any] = {},
    presets: Mapping[str, Any] = {},
) -> None:
    """Calls `main` with the flags of the command line, and exits."""
    stops.owns_process = True
    sys.unraisablehook = leave_on_ctrl_c
    gc.freeze()  # or each full collection would walk over all that the imports made
    gc.set_threshold(50_000)  # tracing makes many objects and little garbage
    status = 0
    try:
        try:
            args = parse_flags(cls, sys.argv[1:], defaults, presets)
        except BrokenPipeError:  # --help | head
            terminal.close_output()
            sys.exit(141)
        main(args)
    except BaseException as error:
        status = report_error(error, cls)
    if jobs.place_in_job:  # an ordinary exit would wait for the others, which may be waiting for this one
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            jobs.leave(stops.GRACE + 1 if status > 128 else 2)  # wait until a hung peer is killed
        os._exit(status)
    gc.freeze()  # the exit would collect once more
    sys.exit(status)
