"""Makes or claims the folder of a run, and readies one that is resumed."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import re
import sys
import time
import uuid
import zlib
from pathlib import Path
from typing import Any

import filelock
import psutil

from ..errors import SaveError, UsageError, require, warn
from ..files import free_name, to_json, write_file, writing
from ..flags.declared import BaseArgs
from ..flags.saving import saved_form
from . import checkpoints, history

PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "envpool", "gymnax")
UNSAVED = ".unsaved"  # an empty file in the folder of a run that has had no checkpoint yet


def make_new(path: Path) -> Path:
    """Makes the folder `path`, or `path-2` and so on if another run began in the same second."""
    for number in itertools.count(1):
        folder = path.with_name(f"{path.name}-{number}") if number > 1 else path
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def claim(args: BaseArgs) -> tuple[Path, filelock.BaseFileLock]:
    """Returns the run's folder, and the lock that keeps other runs out of it."""
    name = re.sub(r"[^\w.-]", "_", f"{args.env_id:.80}__{args.exp_name:.80}__{args.seed}")
    folder = Path(args.resume or args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        if args.resume or args.run_dir:
            folder.mkdir(exist_ok=True)
        else:
            folder = make_new(folder)
        lock = filelock.FileLock(folder / ".lock", timeout=0, thread_local=False)
        lock.acquire()
    except filelock.Timeout:
        hint = f"stop that one first. If it died on another machine, delete {folder / '.lock'}"
        raise UsageError(f"{folder} is in use by a live run; {hint}.") from None
    except OSError as error:
        hint = "make it writable, or resume a copy of it" if args.resume else "give another --run-dir"
        raise UsageError(f"cannot write to {folder}: {error.strerror}; {hint}.") from None
    return folder, lock


def follow(folder: Path, lock: os.stat_result) -> Path:
    """Returns where a live run's folder is now, which it finds by the lock file that the run has open."""

    def is_own(folder: Path) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(lock, (folder / ".lock").stat())
        return False

    if is_own(folder):
        return folder
    for file in psutil.Process().open_files():
        if is_own(Path(file.path).parent):
            return Path(file.path).parent
    raise SaveError(
        f"{folder} is no longer this run's folder: it was deleted, or moved to another disk. If it was "
        "moved, go on there with --resume."
    )


def new_info(folder: Path, script: Path) -> dict[str, Any]:
    """Returns a new run's `run.json`. It refuses a folder with a file that it would replace or adopt."""
    require(
        not (folder / "args.json").exists(),
        f"{folder} holds a run already; use --resume, or another --run-dir.",
    )
    names = ["metrics.csv", history.EVENTS, "checkpoints/*", "replay.npz", "*.py.txt"]
    if not (folder / UNSAVED).exists():  # with UNSAVED, run.json is left from a launch that failed early
        names.append("run.json")
    for file in (file for name in names for file in folder.glob(name)):
        raise UsageError(f"{file} is there already, and the run would use it; move it, or change --run-dir.")
    with writing(folder):
        (folder / UNSAVED).touch()
    versions = {"python": sys.version.split()[0]}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"id": uuid.uuid4().hex, "script": script.stem, "versions": versions}


def write_settings(folder: Path, args: BaseArgs, script: Path, info: dict[str, Any]) -> None:
    with writing(folder):
        (folder / "checkpoints").mkdir(exist_ok=True)
    write_file(folder / "run.json", to_json(info | {"format": checkpoints.FORMAT}))
    write_file(folder / "args.json", to_json(saved_form(args)))
    first = folder / f"{script.name}.txt"
    source = script.read_bytes()
    if source not in map(Path.read_bytes, folder.glob("*.py.txt")):
        copy = folder / f"{script.stem}-{zlib.crc32(source):08x}.py.txt" if first.exists() else first
        write_file(copy, source)
    if first.exists() and first.read_bytes() != source:
        warn(f"{script.name} has changed since it was copied to {first}.")


def rewind(folder: Path, args: BaseArgs, step: int, evaluated: bool, began: float) -> None:
    """Cuts a folder back to the checkpoint of `step`, and keeps a copy of what a user has edited."""
    settings = folder / "args.json"
    text = settings.read_bytes()
    if to_json(json.loads(text)) != text or json.loads(text).keys() - vars(args).keys():
        history.set_aside(settings)
    for later, file in checkpoints.checkpoint_files(folder).items():
        if later > step:
            file.replace(free_name(file.with_suffix(".damaged")))
    history.rewind(folder, began, step, evaluated)
