"""Reads a run's folder on a resume, and writes its logs and checkpoints. In a job only process 0 does."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Tree
from ..errors import require
from ..files import free_name
from ..flags.declared import BaseArgs
from ..flags.saving import env_of, saved_form
from ..play.seeds import Agents
from . import checkpoints, folders, logs, replay_file
from .record import Record, task_of


class Store:
    """Holds the folder's lock and its open logs until `stack` closes."""

    def __init__(
        self,
        args: BaseArgs,
        script: Path,
        spaces: Any,
        say: Callable[[str], None],
        stack: contextlib.ExitStack,
    ) -> None:
        self.args = args
        self.script = script
        self.spaces = spaces
        self.say = say
        self.stack = stack
        self.dir, self.lock = folders.claim(args)
        stack.callback(self.lock.release)
        self.lock_file = (self.dir / ".lock").stat()
        self.info = (
            checkpoints.read_info(self.dir, script) if args.resume else folders.new_info(self.dir, script)
        )
        self.began = time.time()  # a resume moves this back by the seconds of earlier launches
        self.logs: logs.Logs | None = None  # stays None if the run has nothing left to do
        self.saved = Record()  # that of the newest checkpoint
        self.old_flags: dict[str, Any] | None = None  # set from a change of task until its first checkpoint

    @property
    def env_has_changed(self) -> bool:
        """Whether this launch trains on another env than the newest checkpoint did."""
        return self.old_flags is not None and env_of(self.old_flags) != env_of(saved_form(self.args))

    def restore(self, fresh: Tree) -> tuple[Tree, Record]:
        """Returns the newest checkpoint's state and record, and changes nothing in the folder."""
        checkpoint = checkpoints.to_resume(self.dir, quiet=True)  # again, now that no other run can write
        if not checkpoint:
            hint = "copy its checkpoints/ too, or start a new run in another folder"
            require(
                (self.dir / folders.UNSAVED).exists(), f"{self.dir} has no checkpoint to go on from; {hint}."
            )
            return fresh, Record()
        meta = checkpoint.meta
        flags = saved_form(self.args)
        if meta["format"] < checkpoints.FORMAT:
            self.say("an earlier release wrote this run; it goes on with today's method")
        if isinstance(fresh, Agents) and task_of(meta["args"], True) != task_of(flags, True):
            checkpoint = checkpoint.with_part("actors/", fresh.actors)
        state = checkpoint.restore(fresh)
        self.began -= meta["seconds"]
        record = Record(*(meta[name] for name in Record._fields))
        self.saved = record._replace(called_off=record.called_off and self.args.auto_resume)
        if task_of(meta["args"]) == task_of(flags):
            return state, self.saved
        self.say("the task has changed: the best score and the patience count from here")
        self.old_flags = meta["args"]
        return state, record.on_new_task(meta["args"])

    def rewind(self, record: Record, replay: dict[str, np.ndarray] | None) -> None:
        """Fills in any saved replay, and cuts the folder back to the step that the run resumes at."""
        path = self.dir / "replay.npz"
        has_replay = record.step and path.exists() and not self.env_has_changed
        if replay and has_replay and replay_file.load_replay(path, replay, self.spaces):
            self.say(f"replay restored from {path}")
        was_evaluated = record.step in dict(record.all_evaluations())
        folders.rewind(self.dir, self.args, record.step, was_evaluated, self.began)
        self.say(
            f"resuming at step {record.step:,}" if record != Record() else "no checkpoint yet: starting again"
        )

    def open_logs(self, record: Record) -> None:
        if not self.old_flags:  # a new task may yet fail, and must then leave the run as it was
            self.write_settings(record)
        self.logs = logs.Logs(self.args, self.dir, self.began, self.info.get("id"), self.stack)

    def write_settings(self, record: Record) -> None:
        folders.write_settings(
            self.dir, self.args, self.script, self.info | {"task_changes": record.task_changes}
        )

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if self.logs:
            self.dir = folders.follow(self.dir, self.lock_file)
            self.logs.write(step, scalars)

    def is_save_due(self, record: Record) -> bool:
        is_best = checkpoints.best_first(record.evaluations)[:1] == [record.step]
        return (
            is_best or bool(self.old_flags) or record.has_passed(self.args.checkpoint_every, self.saved.step)
        )

    def save(self, state: Tree, record: Record, replay: dict[str, np.ndarray] | None) -> None:
        if not self.logs or record == self.saved:
            return
        self.dir = folders.follow(self.dir, self.lock_file)
        self.logs.sync()
        try:
            self.write_checkpoint(state, record, replay)
        except OSError:
            if folders.follow(self.dir, self.lock_file) == self.dir:
                raise
            self.save(state, record, replay)  # the folder has just been moved

    def write_checkpoint(self, state: Tree, record: Record, replay: dict[str, np.ndarray] | None) -> None:
        path = self.dir / "replay.npz"
        if self.env_has_changed and path.exists():
            self.say(f"the replay of the other env is kept as {path.rename(free_name(path))}")
        if self.old_flags:
            self.write_settings(record)
        meta = {
            "seconds": time.time() - self.began,
            "args": saved_form(self.args),
            "spaces": dataclasses.asdict(self.spaces),
        }
        checkpoints.save(self.dir, state, record._asdict() | meta)
        (self.dir / folders.UNSAVED).unlink(missing_ok=True)
        self.old_flags = None
        if replay:
            replay_file.save_replay(path, replay)
        self.saved = record
