"""Merges the flags of a saved run with those given beside --resume or --evaluate."""

import dataclasses
import importlib.util
import sys
from pathlib import Path
from typing import Any, get_type_hints

import flax.linen as nn

from . import flags, jobs, saved, utils


def safe_to_import(env_id: str, folder: Path) -> bool:
    """Whether a saved env id runs only code that the user had already, and none that came with `folder`."""
    module, _, name = env_id.rpartition(":")
    if not module:
        return True
    names = module.split(".")
    if name.isidentifier() or names[0] in sys.stdlib_module_names or any(n[:1] in "_" for n in names):
        return False
    spec = importlib.util.find_spec(names[0])
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    for place in (Path(p).resolve() for p in [*places, names[0]]):  # the working folder is searched too
        if place.is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(place):
            return False
    return True


def given_flags(args: Any, unset: Any, words: set[str], prefix: str = "") -> dict[str, Any]:
    """Those on the command line, by any of their names, or set in Python to other than the default."""
    given = {}
    for field in dataclasses.fields(args):
        value, default = getattr(args, field.name), getattr(unset, field.name)
        names = {prefix + field.name, f"{prefix}no_{field.name}"}
        for mark in getattr(field.type, "__metadata__", ()):
            names |= {name.lstrip("-").replace("-", "_") for name in getattr(mark, "aliases", None) or ()}
        if dataclasses.is_dataclass(value) and type(value) is type(default):
            given[field.name] = given_flags(value, default, words, f"{prefix}{field.name}.")
        elif field.init and (value != default or names & words):
            given[field.name] = value
    return given


def overlay(old: Any, given: dict[str, Any]) -> Any:
    nested = {
        k for k, x in given.items() if isinstance(x, dict) and dataclasses.is_dataclass(getattr(old, k))
    }
    return dataclasses.replace(
        old, **given | {name: overlay(getattr(old, name), given[name]) for name in nested}
    )


def network_flags(cls: Any) -> set[str]:
    """The flags that saved weights depend on: those named as a field of one of the script's networks."""
    members = vars(sys.modules[cls.__module__]).values()
    networks = [x for x in members if isinstance(x, type) and issubclass(x, nn.Module)]
    names = {field.name for network in networks for field in dataclasses.fields(network)} - {"name", "parent"}
    return names & {field.name for field in dataclasses.fields(cls)}


def read_flags(cls: Any, folder: Path) -> Any:
    old = saved.args_from(cls, saved.as_first_release_had(saved.read_json(folder / "args.json")))
    kinds = get_type_hints(cls)
    for field in dataclasses.fields(old):
        if (value := getattr(old, field.name)) is not None or field.default is not None:
            flags.require_type(field.name, value, kinds[field.name], f" in {folder / 'args.json'}")
    return old


def keep_the_network(old: Any, new: Any, given: dict[str, Any], script: str) -> None:
    """A checkpoint is used with the network that it was trained as, whatever `args.json` says by now."""
    if new.evaluate:
        checkpoint = saved.load_checkpoint(new.evaluate, script, new.best, quiet=True)
    elif files := saved.checkpoint_files(Path(new.resume)):
        checkpoint = saved.first_intact(files.values(), to_train=True, quiet=True)
    else:
        return
    own = saved.args_from(type(old), known := saved.as_first_release_had(checkpoint.meta["args"]))
    for name in sorted(network_flags(type(old)) & known.keys()):
        setattr(old, name, value := getattr(own, name))
        utils.require(
            getattr(overlay(old, given), name) == value,
            f"{flags.flag(name)} would change the saved shape or meaning of the weights, which were trained "
            f"with {value}; leave it out, or start a new run.",
        )


def merge_saved_flags(args: Any, script: str) -> Any:
    new = dataclasses.replace(args, exp_name=args.exp_name or Path(script).stem)
    modes = [flags.flag(name) for name in ("resume", "evaluate", "auto_resume") if getattr(new, name)]
    utils.require(len(modes) < 2, f"{' and '.join(modes)} exclude each other; give one.")
    utils.require(
        new.run_dir or not new.auto_resume, "--auto-resume needs a fixed folder; add --run-dir DIR."
    )
    utils.require(new.evaluate or not new.best, "--best picks the policy to play; add --evaluate DIR.")
    utils.require(new.eval_episodes or not new.evaluate, "--evaluate needs --eval-episodes of at least 1.")
    if new.auto_resume and Path(new.run_dir, "args.json").exists():
        new.resume = new.run_dir
    if not (new.resume or new.evaluate):
        return new
    folder = Path(new.resume or new.evaluate)
    cure = f"{modes[0]} works in the run's own folder; drop --run-dir."
    utils.require(Path(new.run_dir or folder) == folder, cure)
    saved.read_info(folder, script)
    old = read_flags(type(args), folder)
    words = {
        word.split("=")[0].lstrip("-").replace("-", "_")
        for word in getattr(args, "argv", ())
        if word[:1] == "-"
    }
    given = given_flags(args, type(args)(), words)
    utils.require(
        "env_id" in given or safe_to_import(old.env_id, folder),
        f"this run's env is made by the code in {old.env_id!r}, which a folder may not run by itself; "
        "if you trust it, give it again with --env-id.",
    )
    keep_the_network(old, new, given, script)
    moved = given.get("env_id", old.env_id) != old.env_id and hasattr(old, "env_backend")
    if moved and not utils.extra("env_ids").can_run(old.env_backend, given["env_id"]):
        old.env_backend, old.env_kwargs = "auto", {}  # they were for another library
    if new.evaluate:  # what the run did beside training is no part of playing its policy
        old.capture_video, old.eval_episodes = False, old.eval_episodes or new.eval_episodes
    launch = {name: getattr(new, name) for name in saved.LAUNCH_FLAGS & vars(new).keys()}
    return overlay(old, given | launch | {"env_kwargs": old.env_kwargs | new.env_kwargs})


def with_saved_flags(args: Any, script: str) -> Any:
    """A copy of `args`. If they name a saved run, its flags fill in for those that were not given."""
    if args.num_processes == 1:
        return merge_saved_flags(args, script)
    merged = jobs.from_leader(lambda: dataclasses.asdict(merge_saved_flags(args, script)))
    launch = {name: getattr(args, name) for name in (saved.LAUNCH_FLAGS - {"resume"}) & merged.keys()}
    return dataclasses.replace(saved.args_from(type(args), merged), resume=merged["resume"], **launch)
