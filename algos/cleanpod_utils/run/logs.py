"""Writes a run's scalars to TensorBoard, `metrics.csv` and W&B."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ..files import writing
from ..flags.declared import BaseArgs
from ..flags.saving import saved_form
from . import history


@contextlib.contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    file = path.open("ab")
    try:
        yield file
    finally:
        with contextlib.suppress(OSError):  # each write has been flushed, or has told of its failure
            file.close()


class Logs:
    """Keeps the logs open until `stack` closes. Seconds count from the time `began`."""

    def __init__(
        self, args: BaseArgs, folder: Path, began: float, run_id: str | None, stack: contextlib.ExitStack
    ) -> None:
        self.folder = folder
        self.began = began
        flags = {k: x if isinstance(x, int | float | str) else str(x) for k, x in saved_form(args).items()}
        with writing(folder):
            self.table = stack.enter_context(appending(folder / "metrics.csv"))
            self.record = stack.enter_context(appending(history.events_path(folder, began)))
            if not self.table.tell():
                self.table.write(history.HEADER)
            self.events = RecordWriter(self.record)
            self.events.write(Event(wall_time=began, file_version="brain.Event:2").SerializeToString())
            self.events.write(Event(wall_time=began, summary=hparams_pb(flags)).SerializeToString())
            self.record.flush()
            self.table.flush()
        self.wandb = None
        if args.track:
            import wandb

            self.wandb = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                dir=folder.absolute(),
                id=run_id,
                name=folder.name,
                config=flags,
                resume="allow",
                reinit="create_new" if wandb.run else None,  # the caller's own run goes on beside this one
            )
            self.wandb.define_metric("*", step_metric="global_step")
            stack.callback(self.wandb.finish)

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        seconds = time.time() - self.began
        # `csv` would not quote a carriage return.
        rows = [history.Row(step, seconds, tag.replace("\r", " "), x) for tag, x in scalars.items()]
        with writing(self.folder):
            self.events.write(history.as_event(rows, self.began))
            self.record.flush()
            self.table.write(history.as_csv(rows))
            self.table.flush()
        if self.wandb:
            self.wandb.log({"global_step": step, **scalars})

    def sync(self) -> None:
        """Puts the record, which a resume goes on from, on the disk."""
        with writing(self.folder):
            os.fsync(self.record.fileno())
