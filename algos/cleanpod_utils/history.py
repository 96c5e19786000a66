"""Reads a run's logs, and cuts them back to a checkpoint.

The TensorBoard events are the record. `metrics.csv` is a copy that people edit, so it is never needed, and
unless it is exactly as the run wrote it, it is kept under another name.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from .errors import warn
from .files import replacing, write_file

EVENTS = "events.out.tfevents.*.cleanpod"
HEADER = b"step,seconds,tag,value\n"


class Row(NamedTuple):
    step: int
    seconds: float
    tag: str
    value: float


def events_path(folder: Path, began: float) -> Path:
    return folder / EVENTS.replace("*", str(int(began)))


def as_event(rows: list[Row], began: float) -> bytes:
    """Of rows that have the same step and time."""
    event = Event(step=rows[0].step, wall_time=began + rows[0].seconds)
    for row in rows:
        event.summary.value.add(tag=row.tag, simple_value=row.value)
    return event.SerializeToString()


def as_csv(rows: Iterable[Row]) -> bytes:
    text = io.StringIO()
    lines = ((row.step, f"{row.seconds:.3f}", row.tag, f"{row.value:.9g}") for row in rows)
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


def read_events(folder: Path) -> list[Row]:
    """There are two files only if a resume was killed, and then both reach the checkpoint."""

    def rows_of(path: Path) -> list[Row]:
        events = list(LegacyEventFileLoader(str(path)).Load())  # up to the first record that is damaged
        began = min((event.wall_time for event in events), default=0)
        return [
            Row(
                event.step,
                event.wall_time - began,
                x.tag.replace("\r", " "),
                float(str(np.float32(x.simple_value))),
            )
            for event in events
            for x in event.summary.value
            if x.HasField("simple_value")
        ]

    return max(map(rows_of, folder.glob(EVENTS)), key=len, default=[])


def own_rows(content: bytes, recorded: list[Row]) -> list[Row] | None:
    """The rows of a `metrics.csv` that is spelled as we write it and agrees with the record, or else None."""
    try:
        _, *lines = csv.reader(io.StringIO(content.decode(), newline=""))
        rows = [Row(int(step), float(seconds), tag, float(value)) for step, seconds, tag, value in lines]
    except (ValueError, csv.Error):
        return None
    pairs = list(zip(rows, recorded))
    same = all((a.step, a.tag) == (b.step, b.tag) for a, b in pairs)
    same &= np.allclose([a.value for a, _ in pairs], [b.value for _, b in pairs], 1e-6, 1e-37, equal_nan=True)
    in_order = all(a.step <= b.step for a, b in itertools.pairwise(rows))
    return rows if same and in_order and HEADER + as_csv(rows) == content else None


def set_aside(path: Path, why: str = "is not as the run wrote it") -> None:
    copies = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    copy = next(copy for copy in copies if not copy.exists() and not copy.is_symlink())
    write_file(copy, path.read_bytes())
    warn(f"{path} {why}; it is kept as {copy}, and written anew.")


def rewind(folder: Path, began: float, step: int, evaluated: bool) -> None:
    """Writes both logs anew up to the checkpoint of `step`, as of a run that started at the time `began`."""

    def was_saved(row: Row) -> bool:
        is_evaluation = re.match(r"(seed\d+/)?eval/", row.tag)
        return row.step < step or row.step == step and (evaluated or not is_evaluation)

    table = folder / "metrics.csv"
    recorded = read_events(folder)
    content = table.read_bytes() if table.exists() else b""
    own = own_rows(content, recorded) if content else []
    rows = list(filter(was_saved, [*(own or []), *recorded[len(own or []) :]]))  # it has more digits
    if own is None or len(own) > max(len(rows), len(recorded)):
        set_aside(table)
    elif own and not rows:
        set_aside(table, "is of steps that were never saved")
    with replacing(events_path(folder, began)) as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=began, file_version="brain.Event:2").SerializeToString())
        for _, group in itertools.groupby(rows, key=lambda row: (row.step, row.seconds)):
            writer.write(as_event(list(group), began))
    for stale in set(folder.glob(EVENTS)) - {events_path(folder, began)}:
        stale.unlink()
    write_file(table, HEADER + as_csv(rows))
