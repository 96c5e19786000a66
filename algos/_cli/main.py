"""The `cleanpod` command."""

import argparse
import importlib
import os
import signal
import sys
from pathlib import Path
from types import ModuleType

from .fork import SCRIPTS, fork

TOOLS = {"plot": "draw learning curves and print final scores", "export": "write a policy as ONNX"}


def load(name: str) -> ModuleType:
    """Imports a module. Ctrl-C then exits at once, as JAX's import often swallows a KeyboardInterrupt."""
    before = signal.getsignal(signal.SIGINT)
    if before is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    module = importlib.import_module(name)
    signal.signal(signal.SIGINT, before)
    return module


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for any name of a file
    if sys.argv[1:] and (name := sys.argv[1]) in (*SCRIPTS, *TOOLS):  # the rest of the line is its own
        sys.argv[:2] = [f"cleanpod {name}"]
        module = load(f"{__package__}.{name}" if name in TOOLS else f"cleanpod.{name}")
        if name in TOOLS:
            return load("tyro").cli(module.main)
        return module.utils.cli(module.main, module.Args, module.DEFAULTS, getattr(module, "PRESETS", {}))

    purpose = "Runs a script, copies one for you to change, or works on its runs. Each command has a --help."
    parser = argparse.ArgumentParser("cleanpod", description=purpose)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in SCRIPTS:
        commands.add_parser(name, help=SCRIPTS[name].read_text("utf-8").splitlines()[0].strip('"'))
    for name, purpose in TOOLS.items():
        commands.add_parser(name, help=purpose)
    forking = commands.add_parser("fork", help="copy a script and the shared code into a folder")
    forking.add_argument("script", choices=SCRIPTS)
    forking.add_argument("folder", type=Path)
    args = parser.parse_args()
    try:
        fork(args.script, args.folder)
    except OSError as error:
        parser.exit(2, f"error: cannot fork: {error}; choose another folder.\n")
