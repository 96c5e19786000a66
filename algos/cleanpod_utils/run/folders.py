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
from ..files import free_name, read_json, to_json, write_file, writing
from ..flags.declared import BaseArgs
from ..flags.saving import saved_form
from . import checkpoints, history

PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "envpool", "gymnax")
UNSAVED = ".unsaved"  # an empty file in the folder of a run that has had no checkpoint yet


def make_new(path: Path) -> Path:
    """`path`, or `path-2` and so on if another run began in the same second."""
    for number in itertools.count(1):
        folder = path.with_name(f"{path.name}-{number}") if number > 1 else path
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def claim(args: BaseArgs) -> tuple[Path, filelock.BaseFileLock]:
    """The run's folder, and the lock that keeps other runs out of it."""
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
        cure = f"stop that one first. If it died on another machine, delete {folder / '.lock'}"
        raise UsageError(f"{folder} is in use by a live run; {cure}.") from None
    except OSError as error:
        cure = "make it writable, or resume a copy of it" if args.resume else "give another --run-dir"
        raise UsageError(f"cannot write to {folder}: {error.strerror}; {cure}.") from None
    return folder, lock


def follow(folder: Path, lock: os.stat_result) -> Path:
    """Where a live run's folder is now. It is the one with the very file that the run holds as its lock."""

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
    """What `run.json` has of a new run. Refuses a folder with a file that it would replace or adopt."""
    require(
        not (folder / "args.json").exists(),
        f"{folder} holds a run already; use --resume, or another --run-dir.",
    )
    names = ["metrics.csv", history.EVENTS, "checkpoints/*", "replay.npz", "*.py.txt"]
    if not (folder / UNSAVED).exists():  # or else a launch wrote this one, and got no further
        names.append("run.json")
    for file in (file for name in names for file in folder.glob(name)):
        raise UsageError(f"{file} is there already, and is no new run's; move it, or give another --run-dir.")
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


def died_unsaved(folder: Path, info: dict[str, Any]) -> bool:
    """Whether a run without checkpoints never had any. Before format 4, only its logs can tell."""
    if (folder / UNSAVED).exists():
        return True
    rows = history.read_events(folder)
    table = folder / "metrics.csv"
    if not rows:
        return not table.exists() or table.read_bytes().count(b"\n") <= 1
    if info["format"] > 1 and not (folder / "checkpoints").is_dir():  # a run makes it at the start
        return False
    flags = read_json(folder / "args.json")
    cycles = sorted({row.step for row in rows if row.step})
    if not cycles:
        return True
    was_evaluated = any(row.tag == "eval/return" for row in rows)  # the first is the best, and is saved
    was_due = len(cycles) > 1 and 0 < (flags.get("checkpoint_every") or 0) <= cycles[-2]
    return not (was_evaluated or was_due or cycles[-1] >= (flags.get("total_timesteps") or 0))


def take_back(folder: Path, args: BaseArgs, step: int, evaluated: bool, began: float) -> None:
    """To the checkpoint of `step`. Nothing that a user wrote is lost."""
    settings = folder / "args.json"
    text = settings.read_bytes()
    if to_json(json.loads(text)) != text or json.loads(text).keys() - vars(args).keys():
        history.set_aside(settings)
    for later, file in checkpoints.checkpoint_files(folder).items():
        if later > step:
            file.replace(free_name(file.with_suffix(".damaged")))
    history.rewind(folder, began, step, evaluated)
