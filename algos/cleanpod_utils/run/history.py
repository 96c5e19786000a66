"""Reads a run's logs, and cuts them back to a checkpoint.

The TensorBoard events are the record. `metrics.csv` is a copy that people edit, so it is never needed, and
unless it is exactly as the run wrote it, it is kept under another name.
"""

import contextlib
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

from ..errors import warn
from ..files import free_name, replacing, write_file

EVENTS = "events.out.tfevents.*.cleanpod"
STOPPED_EARLY = "charts/stopped_early"  # the tag of the last row of a run that met its rule
EPISODES = "charts/episodes"  # the tag of the number of episodes that a row's means are of
HEADER = b"step,seconds,tag,value\n"


class Row(NamedTuple):
    step: int
    seconds: float
    tag: str
    value: float


def events_path(folder: Path, began: float) -> Path:
    return folder / EVENTS.replace("*", str(int(began)))


def as_event(rows: list[Row], began: float) -> bytes:
    """Serialises rows of one step and time as a TensorBoard event."""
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
    """Returns the rows of the TensorBoard file. If a killed resume left two, it takes the longer."""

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


def read_table(folder: Path) -> list[Row]:
    path = folder / "metrics.csv"
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = csv.DictReader(file)
            if not set(Row._fields) <= set(lines.fieldnames or ()):
                raise ValueError("its first line is not step,seconds,tag,value")
            rows = []
            for line in filter(lambda line: line["value"], lines):  # a live run's last may be unfinished
                if line.get(None):
                    raise ValueError(f"line {lines.line_num} has more cells than the first")
                rows.append(
                    Row(int(float(line["step"])), float(line["seconds"]), line["tag"], float(line["value"]))
                )
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}; save it as UTF-8, with commas and decimal points") from None
    return sorted(rows, key=lambda row: row.step)


def agree(table: list[Row], recorded: list[Row]) -> bool:
    """Returns whether the rows of `metrics.csv` and of the events are the same, as far as both go."""
    pairs = list(zip(table, recorded))
    values = np.reshape([(a.value, b.value) for a, b in pairs], (-1, 2)).T
    return all((a.step, a.tag) == (b.step, b.tag) for a, b in pairs) and np.allclose(
        values[0], values[1], 1e-6, 1e-37, True
    )


def read_history(folder: Path) -> list[Row]:
    """Returns a run's rows from its events, or from `metrics.csv` if that agrees, as it has more digits."""
    recorded = read_events(folder)
    try:
        table = read_table(folder)
    except OSError, ValueError:
        if not recorded:
            raise
        return recorded
    return table + recorded[len(table) :] if agree(table, recorded) else recorded


def set_aside(path: Path, why: str = "is not as the run wrote it") -> None:
    copy = free_name(path)
    write_file(copy, path.read_bytes())
    warn(f"{path} {why}; it is kept as {copy}, and written anew.")


def rewind(folder: Path, began: float, step: int, evaluated: bool) -> None:
    """Writes both logs anew up to the checkpoint of `step`, as of a run that started at the time `began`."""

    def was_saved(row: Row) -> bool:
        is_evaluation = re.match(r"(seed\d+/)?eval/", row.tag)
        return row.step < step or row.step == step and (evaluated or not is_evaluation)

    history = []
    with contextlib.suppress(OSError, ValueError):
        history = read_history(folder)
    rows = list(filter(was_saved, history))
    table = folder / "metrics.csv"
    content = table.read_bytes() if table.exists() else b""
    # A row past the checkpoint is dropped without a backup only if the events have it: a user may add rows.
    own = history if content == HEADER + as_csv(rows) else history[: max(len(rows), len(read_events(folder)))]
    if not (HEADER + as_csv(own)).startswith(content):
        set_aside(table)
    elif len(content) > len(HEADER) and not rows:
        set_aside(table, "is of steps that were never saved")
    with replacing(events_path(folder, began)) as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=began, file_version="brain.Event:2").SerializeToString())
        for _, group in itertools.groupby(rows, key=lambda row: (row.step, row.seconds)):
            writer.write(as_event(list(group), began))
    for stale in set(folder.glob(EVENTS)) - {events_path(folder, began)}:
        stale.unlink()
    write_file(table, HEADER + as_csv(rows))
