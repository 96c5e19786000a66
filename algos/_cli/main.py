"""The `cleanpod` command."""

import argparse
import importlib
import sys
from pathlib import Path

import tyro

import cleanpod_utils as utils

from .fork import SCRIPTS, fork

TOOLS = {"plot": "draw learning curves and print final scores", "export": "write a policy as ONNX"}


def main() -> None:
    if sys.argv[1:] and (name := sys.argv[1]) in (*SCRIPTS, *TOOLS):  # the rest of the line is its own
        sys.argv[:2] = [f"cleanpod {name}"]
        if name in TOOLS:
            return tyro.cli(importlib.import_module(f"cleanpod._cli.{name}").main)
        script = importlib.import_module(f"cleanpod.{name}")
        return utils.cli(script.main, script.Args, script.DEFAULTS, script.PRESETS)

    purpose = "Runs a script, copies one for you to change, or works on its runs."
    parser = argparse.ArgumentParser("cleanpod", description=purpose)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in SCRIPTS:
        commands.add_parser(name, help=f"train or evaluate; see cleanpod {name} --help")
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
