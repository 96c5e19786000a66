"""Tells which runs are seeds of one setting, and labels a setting by what sets it apart from the others."""

import ast
import contextlib
import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from cleanpod_utils.files import read_json
from cleanpod_utils.flags.declared import LAUNCH, LOGGING, NOTES, spelled
from cleanpod_utils.run import checkpoints, migrations, sources

# These change what is logged or saved, or where a run is, but not what it learns.
BOOKKEEPING = LAUNCH | LOGGING | NOTES | {"env_id", "seed", "num_seeds", "save_replay"}
BOOKKEEPING |= {"eval_seed", "eval_episodes", "eval_envs", "chunk_cycles"}


class Setting(NamedTuple):
    env: str
    name: str
    script: str
    saved: dict[str, Any]  # all its flags
    flags: dict[
        str, Any
    ]  # those that make the setting, with its "(code)" and the tasks that it came "(after)"
    given: set[str]  # those that its user set; of an older run, all
    sources: dict[str, tuple[Any, ...]]  # by the flag that names another run: its id, step and lineage
    first_step: int  # of its present task, less one
    suffix: str = ""


def code_of(folder: Path) -> str:
    """Returns a digest of the versions of a run's script, in which comments and docstrings do not count."""
    versions = set()
    for path in folder.glob("*.py.txt"):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
        versions.add(ast.dump(tree))
    return hashlib.sha256(repr(sorted(versions)).encode()).hexdigest()[:6] if versions else ""


def read_setting(folder: Path, plotted: list[Path], depth: int = 0) -> Setting:
    saved = migrations.upgrade_flags(read_json(folder / "args.json"))
    info = read_json(folder / "run.json") if (folder / "run.json").exists() else {}
    changes = info.get("task_changes", [])
    if info.get("format") == 3 and checkpoints.checkpoint_files(folder):  # which alone tell of them
        changes = checkpoints.load_checkpoint(folder, None).meta["task_changes"]
    tasks = [
        " ".join(
            [
                task.get("env_id", "another task"),
                *(json.dumps(x) for x in task.values() if type(x) is dict and x),
            ]
        )
        for task in changes
    ]
    flags = {name: x for name, x in saved.items() if name not in BOOKKEEPING}
    flags["obs_layout"] = flags["obs_layout"].replace("format-1", "auto")  # which read nearly all envs alike
    flags["preset"] = flags["preset"].replace("textbook", "default")
    flags |= {"(code)": code_of(folder), "(after)": ", ".join(tasks)}
    given = {name.partition(".")[0] for name in saved.get("given", flags)} | {"preset", "(code)", "(after)"}

    named = {}
    for flag, path in sources.named_by(saved).items():
        record = sources.record_of(saved, flag)
        lineage = record["id"] or path  # a source that is gone is like no other
        if record["id"] and depth < 10 and (place := sources.find(record, folder, [Path(path), *plotted])):
            with contextlib.suppress(ValueError):
                source = read_setting(place, plotted, depth + 1)
                before = {name: lineage for name, (_, _, lineage) in source.sources.items()}
                lineage = json.dumps([source.env, source.flags | before], sort_keys=True)
        named[flag] = record["id"], record["step"], lineage

    script = str(info.get("script", ""))
    name = re.sub(rf"[\W_]*seed[\W_]?{saved.get('seed')}(?!\d)", "", str(saved.get("exp_name") or ""))
    first_step = changes[-1]["step"] if changes else -1
    return Setting(str(saved["env_id"]), name or script, script, saved, flags, given, named, first_step)


def name_sources_alike(settings: list[Setting]) -> None:
    """Seeds that each start from, or play, their own seed of an earlier setting are one setting too."""
    named: list[Any] = [
        (setting.flags, flag, *source) for setting in settings for flag, source in setting.sources.items()
    ]
    names: dict[Any, str] = {}
    for flags, flag, run_id, step, lineage in named:
        has_many_steps = len({other[3] for other in named if other[1:3] == (flag, run_id)}) > 1
        key = flag, lineage, step if has_many_steps else None
        is_taken = any((other[0], name) == (flag, flags[flag]) for other, name in names.items())
        flags[flag] = names.setdefault(key, flags[flag] + f" (run {run_id!s:.6}, step {step})" * is_taken)


def differing_flags(settings: list[Setting]) -> set[str]:
    """Returns those that differ between runs on one env. A flag that an older run lacks counts as off."""
    rows = [{name: json.dumps(x, sort_keys=True) for name, x in own.flags.items() if x} for own in settings]
    counts = pd.DataFrame(rows).groupby([own.env for own in settings]).nunique(dropna=False)
    return set(counts.columns[counts.max() > 1])


def as_words(flag: str, value: Any) -> str:
    if flag.startswith("("):
        return f"{flag[:-1]} {value})" if value else ""
    if isinstance(value, bool):
        return spelled(flag if value else f"no_{flag}")
    if isinstance(value, list):
        value = " ".join(map(str, value))
    if not value and flag in ("init_from", "opponents"):
        return ""
    return f"{spelled(flag)} {value if isinstance(value, str) else json.dumps(value, sort_keys=True)}"


def labels(settings: list[Setting]) -> list[str]:
    """Returns each one's name and the flags that set it apart, but for those that follow from its preset."""
    name_sources_alike(settings)
    shown = {}
    for script, preset in {(own.script, own.flags["preset"]) for own in settings}:
        kin = [own for own in settings if own.script == script]
        alike = [own for own in kin if own.flags["preset"] == preset]
        given = set().union(*(own.given for own in alike))
        shown[script, preset] = differing_flags(alike) | differing_flags(kin) & given

    def label(own: Setting) -> str:
        is_shared = any(other.name == own.name and other.script != own.script for other in settings)
        flags = sorted(
            shown[own.script, own.flags["preset"]] & own.flags.keys(), key=lambda x: (x[0] == "(", x)
        )
        words = [own.name, f"({own.script})" * is_shared, *(as_words(x, own.flags[x]) for x in flags)]
        return " ".join(filter(None, words)) + own.suffix

    return list(map(label, settings))
