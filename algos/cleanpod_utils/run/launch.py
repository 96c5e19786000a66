"""Sets up a run's process, and merges the flags that were given with those of a saved run."""

import dataclasses
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from ..envs import ids
from ..envs.spaces.single import MASK
from ..errors import require
from ..files import read_json
from ..flags.checks import checked
from ..flags.declared import (
    AUTO,
    LAUNCH,
    NOTES,
    OPPONENTS,
    OPTIONS,
    BaseArgs,
    CnnArgs,
    HostArgs,
    HostEnvArgs,
    JaxArgs,
    OpponentArgs,
    RunArgs,
    spelled,
)
from ..flags.merging import given_flags, names_in, overlay
from ..flags.saving import NOT_SAVED, saved_form
from ..machine import cpu, jobs
from . import checkpoints, migrations, sources, warm_start
from .checkpoints import Checkpoint

INPUTS = {"frame_stack", "obs_layout", "norm_obs", "centralized_critic"}  # these shape what a network is fed


def start[Args: BaseArgs](args: Args, script: str) -> tuple[Args, Checkpoint | None]:
    """Sets this process up, and returns a copy of `args`.

    With --resume or --evaluate, the saved flags fill in for those not given, and the run's checkpoint is
    returned too. A run with no checkpoint yet gets that of --init-from, or else None.
    """
    args = checked(args)
    given = given_flags(args, type(args)(), args.given)
    args.given = tuple(sorted(names_in(args, given)))
    require_one_mode(args)

    cpu.tune()
    cpu.allocate_on_demand()
    cpu.drop_old_programs()
    if isinstance(args, RunArgs):
        args = set_up_devices(args, script)
    if (
        args.num_processes == 1
    ):  # in a job only process 0 could write a cache, and so skip work that all share
        cpu.cache_programs()

    args, saved = (
        with_saved_run(args, given, script) if args.num_processes == 1 else from_leader(args, given, script)
    )
    args.exp_name = args.exp_name or Path(script).stem
    hint = "JAX_PLATFORMS hides the CPU; add cpu to it, or leave out --cpu-actors."
    require(not (isinstance(args, HostArgs) and args.cpu_actors) or cpu.can_use_cpu(), hint)
    relies = args.target_return is not None or args.patience or args.capture_video
    hint = "--target-return, --patience and --capture-video rely on evaluation; raise --eval-episodes."
    require(args.eval_episodes or not relies, hint)
    if isinstance(args, JaxArgs):
        require_seeds(args, saved)
    if args.capture_video:  # pygame would look for a sound card, and complain of each that is not there
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    return args, saved


def with_precision[Cnn: CnnArgs](args: Cnn, has_cnn: bool) -> Cnn:
    """Returns a copy of `args` in which --bfloat16 is decided, or is None if the network has no CNN."""
    require(has_cnn or not args.bfloat16, "--bfloat16 is for a CNN, and this env gets none; leave it out.")
    if not has_cnn:
        return dataclasses.replace(args, bfloat16=AUTO)
    return dataclasses.replace(args, bfloat16=cpu.has_fast_bfloat16()) if args.bfloat16 is AUTO else args


def set_up_devices(args: Any, script: str) -> Any:
    """Makes as many CPU devices as the flags name, and joins their job."""
    device_ids = [args.learner_device_ids, args.actor_device_ids if isinstance(args, HostArgs) else None]
    highest = max((i for chosen in device_ids for i in chosen or ()), default=0)
    if highest < max(8, os.cpu_count() or 1):
        cpu.make_cpu_devices(highest + 1, given=True)
    if args.slurm or args.coordinator or args.num_processes > 1 or args.process_id:
        args = jobs.enter(args, script)
    for chosen in device_ids:
        if chosen is not None:
            require_devices(chosen)
    return args


def require_seeds(args: JaxArgs, saved: Checkpoint | None) -> None:
    require(args.evaluate or args.eval_seed is None, "--eval-seed needs a run; add --evaluate DIR.")
    require(args.seed + args.num_seeds <= 2**31, "the last seed is not below 2^31; lower --seed.")
    if args.resume or args.num_seeds > 1:  # saved agents are identified by their seeds
        warm_start.require_as_begun(args, saved, "seed")


def require_one_mode(args: BaseArgs) -> None:
    modes = [spelled(name) for name in ("resume", "evaluate", "auto_resume") if getattr(args, name)]
    require(len(modes) < 2, f"{' and '.join(modes)} exclude each other; give one.")
    require(args.run_dir or not args.auto_resume, "--auto-resume needs a fixed folder; add --run-dir DIR.")
    hint = "--best picks a saved policy; add --evaluate DIR or --init-from DIR."
    require(args.evaluate or args.init_from or not args.best, hint)
    require(args.eval_episodes or not args.evaluate, "--evaluate needs --eval-episodes of at least 1.")
    if folder := args.resume or args.evaluate:
        require(
            not args.init_from, f"--init-from starts a new run, and {modes[0]} opens an old one; give one."
        )
        require(
            Path(args.run_dir or folder) == Path(folder),
            f"{modes[0]} works in the run's own folder; drop --run-dir.",
        )
    if path := args.episodes_csv:
        require(args.evaluate, "--episodes-csv needs a run; add --evaluate DIR.")
        require(not os.path.lexists(path), f"{path} exists already; give --episodes-csv a new name.")
        require(
            Path(path).parent.is_dir(),
            f"there is no folder {Path(path).parent} for --episodes-csv; make it first.",
        )


def require_devices(chosen: tuple[int, ...]) -> None:
    problem = "a list of device ids is empty or has one twice; write it as in --learner-device-ids 0 1."
    require(len(set(chosen)) == len(chosen) > 0, problem)
    count = jax.local_device_count()
    hint = f"JAX has {count} {jax.default_backend()} device(s); give ids from 0 to {count - 1}"
    for i in chosen:
        require(0 <= i < count, f"there is no device {i}: {hint}.")


def from_leader[Args: BaseArgs](
    args: Args, given: dict[str, Any], script: str
) -> tuple[Args, Checkpoint | None]:
    """Has process 0 read the saved run, and shares its flags. `Run` shares the arrays later."""
    arrays = {}

    def read() -> tuple[dict[str, Any], tuple[dict[str, Any], bool] | None]:
        merged, saved = with_saved_run(args, given, script)
        arrays.update(saved.arrays if saved and saved.is_source else {})
        return saved_form(merged), (saved.meta, saved.is_source) if saved else None

    merged, saved = jobs.from_leader(read)
    if not merged["resume"] and not saved:
        found = {name: merged[name] for name in (NOTES | OPPONENTS) & merged.keys()}
        return checked(dataclasses.replace(args, **found)), None
    own = {name: getattr(args, name) for name in LAUNCH & merged.keys()} | {"resume": merged["resume"]}
    own |= {name: merged[name] | getattr(args, name) for name in OPTIONS}  # JSON drops objects
    args = dataclasses.replace(checkpoints.args_from(type(args), merged), **own)
    return args, Checkpoint(saved[0], arrays, saved[1]) if saved else None


def with_saved_run[Args: BaseArgs](
    args: Args, given: dict[str, Any], script: str
) -> tuple[Args, Checkpoint | None]:
    if args.auto_resume and Path(args.run_dir or "", "args.json").exists():
        args = dataclasses.replace(args, resume=args.run_dir)
    saved = None
    if folder := args.resume or args.evaluate:
        args, saved = with_saved_flags(args, given, script, Path(folder))
    if args.init_from and not saved:
        args, saved = warm_start.load_source(args, "init_from" in given)
    if isinstance(args, OpponentArgs):
        args = with_opponent_records(args, given, saved)
    return (with_saved_network(args, given, saved) if saved else args), saved


def with_opponent_records(args: Any, given: dict[str, Any], saved: Checkpoint | None) -> Any:
    """Notes in `args` which runs it plays against. It refuses to play an agent that has never learned."""
    opponents = set(args.opponents)
    untrained = set(saved.meta["args"].get("untrained", ())) if saved else opponents

    def require_trained(run: str, agents: set[str]) -> None:
        names = " ".join(sorted(agents))
        hint = f"give a run in which it learned, or have it play at random with --opponents {names}"
        require(not agents, f"{run} never trained {names}, which it had as --opponents; {hint}.")

    require_trained(args.evaluate, untrained - opponents if args.evaluate else set())
    for flag in sorted(sources.named_by(vars(args)).keys() & sources.OPPONENT_FLAGS):
        args, other = sources.load(args, flag, flag in given)
        agents = set(map(str, other.meta["spaces"].get("agents", ())))
        meets_all = flag == "eval_opponent_policy" and len(agents - opponents) > 1
        played = agents if meets_all else opponents
        require_trained(
            f"{spelled(flag)} {getattr(args, flag)}", played & set(other.meta["args"].get("untrained", ()))
        )
    return dataclasses.replace(
        args, opponents=tuple(sorted(opponents)), untrained=tuple(sorted(untrained & opponents))
    )


def with_saved_flags[Args: BaseArgs](
    args: Args, given: dict[str, Any], script: str, folder: Path
) -> tuple[Args, Checkpoint | None]:
    checkpoints.read_info(folder, script)
    old = checkpoints.args_from(type(args), migrations.upgrade_flags(read_json(folder / "args.json")))
    old = checked(old, f" in {folder / 'args.json'}")
    require(
        "env_id" in given or safe_to_import(old.env_id, folder),
        f"this run's env is made by the code in {old.env_id!r}, which a saved run may not import unasked; "
        "if you trust it, give it again with --env-id.",
    )
    require(
        given.get("preset", old.preset) == old.preset,
        f"--preset fills in a new run's flags, and this one began with {old.preset}; give the flags that "
        "should change, or start a new run from this one with --init-from.",
    )
    old = without_conflicting_flags(args, given, old)

    saved = (
        checkpoints.load_checkpoint(folder, script, args.best)
        if args.evaluate
        else checkpoints.to_resume(folder)
    )
    require(
        not (saved and args.init_from) or sources.began_from(vars(old), args.init_from or ""),
        f"{folder} holds a run that did not start from {args.init_from}; give another --run-dir.",
    )
    launch = {name: value for name, value in vars(args).items() if name in LAUNCH}
    joined = {
        "env_kwargs": old.env_kwargs | args.env_kwargs,
        "given": tuple(sorted({*old.given, *args.given})),
    }
    merged = overlay(old, given | launch | joined)
    for name in OPTIONS:
        for key, value in getattr(merged, name).items():
            require(
                not (isinstance(value, str) and value.startswith(NOT_SAVED)),
                f"{key!r} in this run's {name} was an object, {value}; give it again, as in "
                f"main(Args(..., {name}={{{key!r}: ...}})).",
            )
    return merged, saved


def without_conflicting_flags(args: Any, given: dict[str, Any], old: Any) -> Any:
    """Returns the saved flags, without those that would overrule what was given."""
    if isinstance(old, HostEnvArgs) and given.get("env_id", old.env_id) != old.env_id:
        old = dataclasses.replace(old, **options_that_stay(old, args.env_id))
    if isinstance(old, OpponentArgs) and sorted(set(given.get("opponents", old.opponents))) != list(
        old.opponents
    ):
        old = dataclasses.replace(old, eval_opponent_policy=AUTO)  # it was set for the old opponents
    if args.evaluate:  # what the run did beside training is no part of playing its policy
        old = dataclasses.replace(
            old, best=False, capture_video=False, eval_episodes=old.eval_episodes or args.eval_episodes
        )
        for key, value in saved_form(args)["env_kwargs"].items():
            is_overruled = key in old.eval_env_kwargs and "eval_env_kwargs" not in given
            require(
                not is_overruled or value in (old.env_kwargs.get(key), old.eval_env_kwargs[key]),
                f"this run evaluates with its own {key!r}; give the new one in --eval-env-kwargs.",
            )
    return old


def options_that_stay(old: HostEnvArgs, env_id: str) -> dict[str, Any]:
    """Returns the saved env options under a new id. Those for another library are dropped."""
    if not ids.can_run(old.env_backend, env_id):
        return {"env_backend": "auto", "env_kwargs": {}}
    _, implied = old.env_backend == "envpool" and ids.in_envpool(env_id) or (env_id, {})
    return {"env_kwargs": old.env_kwargs | implied}


def with_saved_network[Args: BaseArgs](args: Args, given: dict[str, Any], saved: Checkpoint) -> Args:
    """Returns `args` with the saved values of the flags that shape the network, and refuses other values.

    A flag counts if a Flax module in the script has a field of the same name.
    """
    members = [x for cls in type(args).__mro__ for x in vars(sys.modules[cls.__module__]).values()]
    networks = [x for x in members if isinstance(x, type) and issubclass(x, nn.Module)]
    names = {field.name for network in networks for field in dataclasses.fields(network)} - {"name", "parent"}
    trained = saved.args(type(args))
    if saved.is_source:  # a run's own flags have come back already
        names |= INPUTS | ({"norm_reward", "magnify_rare"} - given.keys())
        if any(part["path"] == [MASK] for part in saved.meta["spaces"].get("parts", ())):
            names.add("action_mask")  # the source network read the mask as part of its observation
    kept = {
        name: getattr(trained, name) for name in sorted(names & saved.meta["args"].keys() & vars(args).keys())
    }
    for name, value in kept.items():
        require(
            name not in given or getattr(args, name) == value,
            f"{spelled(name)} would change the saved shape or meaning of the weights, which were trained "
            f"with {value}; leave it out, or train from scratch.",
        )
    fixed = {*args.given, *kept} if saved.is_source else args.given  # no table of defaults may change them
    return dataclasses.replace(args, **kept, given=tuple(sorted(fixed)))


def safe_to_import(env_id: str, folder: Path) -> bool:
    """Returns whether a saved env id runs only code that the user had already, and none from `folder`."""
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
