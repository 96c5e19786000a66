"""What every run needs and nobody forks an algorithm to change: flags, envs and the run folder."""

import contextlib
import csv
import dataclasses
import importlib.util
import json
import os
import re
import signal
import sys
import time
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_origin, get_type_hints

import gymnasium as gym
import jax
import numpy as np
import tyro
from jax.tree_util import keystr, register_pytree_node
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

Array = Any  # of JAX or NumPy: rollouts pass between the two
Metrics = dict[str, Array]  # by their tags in the log
Result = namedtuple("Result", "run_dir steps eval_returns")  # the mean of each evaluation, oldest first
Step = namedtuple("Step", "obs final_obs reward terminated truncated")  # one real transition in each env
AUTO: Any = None  # the default of a flag that is chosen once the env is known
Usual: Any = type("Usual", (float,), {})  # a default that has a value, yet gives way to a table as AUTO does
FORMAT = 2  # of the run folder
NEED_EXTRAS = """resume auto_resume evaluate best target_return patience capture_video track slurm save_replay
    num_processes action_mask frame_stack obs_layout eval_env_kwargs worker_processes"""
JAX_RULES = dict(jax.interpreters.mlir._platform_specific_lowerings["cpu"])  # as JAX hands operations to XLA


class UsageError(ValueError):
    """A bad flag, env id or run folder. The message names the cause and the cure."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def extra(name: str, needed: object = True) -> Any:
    """A file of `extras/`, beside this one or else in the installed package."""
    package, find = f"{__package__}.extras".lstrip("."), importlib.util.find_spec
    if not find(package) and (installed := find("cleanpod")):
        sys.path += installed.submodule_search_locations or []
    found = find(package) and find(f"{package}.{name}")
    require(found or not needed, f"this needs extras/{name}.py; copy cleanpod's extras beside utils.py.")
    return found and importlib.import_module(found.name)


def optional(name: str, *inputs: Any) -> Any:
    """Calls a `file.function` of `extras/` that only checks or explains, if that file is there."""
    file, function = name.split(".")
    return getattr(module, function)(*inputs) if (module := extra(file, False)) else contextlib.nullcontext()


def __getattr__(name: str, module: str = __name__) -> Any:
    """A name that the first release had, here or in a script, and that has since moved or been retired."""
    if name.startswith("_") or not (compat := extra("compat", needed=False)):
        raise AttributeError(f"{module} has no {name!r}. For a retired name, copy cleanpod's extras here.")
    return compat.find(module, name)


@dataclasses.dataclass(kw_only=True)
class RunArgs:
    exp_name: str = AUTO  # names the run; by default after the script
    run_dir: str | None = None  # by default runs/<env>__<name>__<seed>__<time>
    resume: str | None = None  # go on with the run in this folder; flags given beside it win
    auto_resume: bool = False  # with --run-dir: start, or go on if the run exists
    checkpoint_every: int = AUTO  # steps; also at the end, on a signal and at each best evaluation
    evaluate: str | None = None  # play the policy saved in this folder and train nothing
    best: bool = False  # with --evaluate: the best policy instead of the latest
    episodes_csv: str | None = None  # with --evaluate: write each episode's return to this file
    deterministic: bool = False  # evaluate with the most likely action, not a sample
    eval_episodes: int = 10  # per evaluation; 0 turns it off
    eval_envs: int = 100  # open at a time in an evaluation
    eval_every: int = AUTO  # steps; also before training and at the end
    eval_max_steps: int = 27_000  # an evaluation episode is cut off here
    target_return: float | None = None  # stop when an evaluation reaches this
    patience: int | None = None  # stop after this many evaluations in a row without a new best
    capture_video: bool = False  # save one episode of each evaluation under videos/
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanpod"  # with --track
    wandb_entity: str | None = None  # with --track
    coordinator: str | None = None  # HOST:PORT of process 0, to run as one job over several processes
    num_processes: int = 1  # in that job
    process_id: int = 0  # this one's, from 0
    slurm: bool = False  # take those three from SLURM's variables
    join_timeout: int = 60  # seconds to wait for the other processes


def pytree(cls: Any) -> Any:
    """Lets `Args` pass into `jit`. Floats and the seed are traced, so a search over them compiles once."""
    kinds = {field.name: field.type for field in dataclasses.fields(cls)} | {"total_timesteps": float}
    traced: dict[str, Any] = {name: np.float32 for name in kinds if kinds[name] is float} | {"seed": np.int32}
    hidden = flags.adopt(cls) if (flags := extra("flags", needed=False)) else {}

    def flatten(args: Any) -> tuple[list[Any], Any]:
        leaves = [kind(x) if np.isscalar(x := getattr(args, k)) else x for k, kind in traced.items()]
        return leaves, {name: vars(args)[name] for name in kinds if name not in traced} | hidden

    register_pytree_node(cls, flatten, lambda rest, xs: cls(**rest, **dict(zip(traced, xs))))
    return cls


def parse_flags(cls: Any, defaults: Mapping, argv: Sequence[str], description: str | None = None) -> Any:
    registry, Spec = tyro.constructors.ConstructorRegistry(), tyro.constructors.PrimitiveConstructorSpec
    count = Spec(1, "INT", lambda w: int(x) if (x := float(*w)).is_integer() else x, bool, lambda x: [str(x)])
    options = Spec(1, "JSON", lambda w: json.loads(*w), lambda _: True, lambda x: [json.dumps(x)])
    registry.primitive_rule(lambda info: {int: count, dict[str, Any]: options}.get(info.type))
    shown, kinds = [], get_type_hints(cls)
    for f in dataclasses.fields(cls):  # tyro needs a stand-in for AUTO; --help shows the table's row
        kind = get_origin(kinds[f.name]) or kinds[f.name]
        if f.default is AUTO and kind in (int, float, bool, str, tuple):
            row = [f"{k} {x}" for k, x in zip(defaults["kind"], defaults.get(f.name, ())) if x is not AUTO]
            hint = tyro.conf.arg(help_behavior_hint=f"(default: {', '.join(row) or 'automatic'})")
            shown.append((f.name, Annotated[f.type, hint], kind(-1) if kind in (int, float) else kind()))
    parser = dataclasses.make_dataclass("Args", shown, bases=(cls,), namespace={"__module__": cls.__module__})
    optional("flags.put_run_flags_last", parser)
    parsed = vars(tyro.cli(parser, args=argv, registry=registry, description=description))
    words = {word[2:].split("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    given = {name for name in kinds if words & {name, f"no_{name}"}}
    args = cls(**{k: parsed[k] for k in kinds if k in given or parsed[k] != getattr(parser, k, ...)})
    args.given_flags, args.argv = given, argv
    return args


def cli(main: Callable[[Any], object], cls: Any, defaults: Mapping) -> None:
    try:
        with optional("exits.explaining", cls):
            main(parse_flags(cls, defaults, sys.argv[1:], sys.modules[cls.__module__].__doc__))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def start(args: Any, script: str) -> Any:
    """Sets this process up. Returns a copy of `args`, with the flags of the job or saved run they name."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # a hand-over costs more than a small policy
    if "ynn_fusion_type" not in (flags := os.environ.get("XLA_FLAGS", "")):  # Eigen convolves faster
        os.environ["XLA_FLAGS"] = f"--xla_cpu_experimental_ynn_fusion_type=-individual_convolution {flags}"
    jax.interpreters.mlir.register_lowering(jax.lax.conv_general_dilated_p, lower_convolution, "cpu")
    needed = any((x := vars(args).get(k)) and x != getattr(type(args), k, 0) for k in NEED_EXTRAS.split())
    args = launch.settle(args, script) if (launch := extra("launch", needed)) else args
    return dataclasses.replace(args, exp_name=args.exp_name or Path(script).stem)


def fill_defaults(args: Any, defaults: Mapping, kind: str) -> Any:
    """Fills AUTO and `Usual` flags from a table's columns for `kind` and the preset. The rightmost wins."""
    applies = [set(head.split()) <= {kind, vars(args).get("preset")} for head in defaults["kind"]]
    rows = {k: zip(defaults[k], applies) for k in defaults if isinstance(getattr(args, k, 0), Usual | None)}
    return dataclasses.replace(args, **{k: x for k in rows for x, on in rows[k] if on and x is not AUTO})


def lower_convolution(context: Any, *inputs: Any, **options: Any) -> Any:
    """Makes any `nn.Conv` fast on a CPU. Inside `scan`, its gradient's own layouts take 100 times as long."""
    nhwc, hwio, own = (0, 3, 1, 2), (3, 2, 0, 1), options["dimension_numbers"]
    if own == (fast := type(own)(nhwc, hwio, nhwc)) or len(own.lhs_spec) != 4:
        return JAX_RULES[context.primitive].rule(context, *inputs, **options)

    def convolve(*inputs: Array) -> Array:
        x, kernel = (x.transpose(np.take(a, np.argsort(b))) for x, a, b in zip(inputs, own, fast))
        y = context.primitive.bind(x, kernel, **options | {"dimension_numbers": fast})
        return y.transpose(np.take(nhwc, np.argsort(own.out_spec)))

    return jax.interpreters.mlir.lower_fun(convolve, multiple_results=False)(context, *inputs)


@dataclasses.dataclass
class EnvSpaces:
    """Between an env's observations and actions and a network's. Plain data, so a run can save it."""

    parts: list[dict[str, Any]]  # of an observation; the network gets a float32 vector, or uint8 [C, H, W]
    action: dict[str, Any]  # the network gives an index from 0, or a vector in which [-1, 1] spans the bounds

    @staticmethod
    def of(obs: Any, action: Any) -> "EnvSpaces":
        atari = obs == gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        image = {"image": [84, 84], "channels_last": False, "range": [0, 255]} if atari else {}
        if atari or isinstance(obs, gym.spaces.Box) and len(obs.shape) == 1:
            parts = [{"path": [], "shape": list(obs.shape), **image}]
            if isinstance(action, gym.spaces.Discrete):
                return EnvSpaces(parts, {"n": int(action.n), "start": int(action.start)})
            if action.dtype in ("float32", "float64") and np.abs([action.low, action.high]).max() < 1e30:
                return EnvSpaces(parts, {"low": action.low, "high": action.high, "dtype": action.dtype.name})
        return extra("spaces").Spaces.of(obs, action)

    def __post_init__(self) -> None:
        self.pixels, self.discrete, self.bounded = "image" in self.parts[0], "n" in self.action, True
        self.packing: Any = None  # where extras/spaces.py has put a mask, or a vector beside an image
        self.kind = "pixels" if self.pixels else "discrete" if self.discrete else "continuous"
        self.num_actions: int = self.action["n"] if self.discrete else np.size(self.action["low"])
        self.blank_obs = np.zeros((1, *self.parts[0]["shape"]), np.uint8 if self.pixels else np.float32)

    def observe(self, raw: Any, count: int = 1, xp: Any = np) -> Array:
        """One raw observation, or a batch of `count`, as a new array [count, ...]. `xp` may be jax.numpy."""
        return xp.array(raw, self.blank_obs.dtype).reshape(count, *self.blank_obs.shape[1:])

    def env_actions(self, actions: Array, xp: Any = np) -> Array:
        if self.discrete:
            return actions[:, 0].astype(np.int32) + self.action["start"]
        low, high = self.action["low"], self.action["high"]
        scaled = (high + low) / 2 + (high - low) / 2 * actions.reshape(-1, *low.shape)
        return xp.clip(scaled, low, high).astype(low.dtype)


def seed_for(seed: int, purpose: str, index: int, start: int = 0) -> int:
    """A hash, so that no two runs, envs or restarts share a stream, as they do with seed + index."""
    return int(np.random.SeedSequence([seed, index, start, *purpose.encode()]).generate_state(1)[0] >> 1)


def inspect_env(args: Any, atari_kwargs: dict[str, Any]) -> EnvSpaces:
    """Checks that the env can be made, and settles the flags that depend on it in place."""
    if checks := extra("env_checks", needed=False):
        return checks.inspect_env(args, atari_kwargs)
    if args.env_backend == "auto" and args.env_id not in importlib.import_module("envpool").list_all_envs():
        args.env_backend = "gymnasium"
    with contextlib.closing(HostEnvs(args, [0])) as envs:
        args.env_kwargs = (atari_kwargs if envs.atari else {}) | args.env_kwargs
        return envs.spaces


def open_envs(args: Any, seeds: Sequence[int], purpose: str = "train") -> Any:
    return getattr(extra("host_envs", needed=False), "open_envs", HostEnvs)(args, seeds, purpose)


class HostEnvs:
    """A batch of envpool or Gymnasium envs, one per seed, that never shows an autoreset's filler step."""

    def __init__(self, args: Any, seeds: Sequence[int], purpose: str = "train") -> None:
        self.ids = np.arange(len(seeds), dtype=np.int32)  # of the envs that are still stepped, one per row
        self.returns, self.lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
        self.episodes: list[dict[str, float]] = []  # the ended ones: whole games, with unclipped returns
        self.seeds, self.purpose, self.envs, self.atari = list(seeds), purpose, list[Any](), False
        self.spaces = self.open(args)

    def open(self, args: Any, read: Any = EnvSpaces.of) -> Any:
        (module, _, name), kwargs = args.env_id.rpartition(":"), args.env_kwargs
        if args.env_backend == "gymnasium":
            own = module and getattr(importlib.import_module(module), name, None)
            self.envs = [own(**kwargs) if own else gym.make(name, **kwargs) for _ in self.ids]
            return read(self.envs[0].observation_space, self.envs[0].action_space)
        envpool = importlib.import_module("envpool")  # late: a saved policy loads without any simulator
        self.pool = envpool.make(name, "gymnasium", num_envs=len(self.ids), seed=self.seeds, **kwargs)
        self.atari, self.keys = "repeat_action_probability" in self.pool.config, self.pool._state_keys
        self.action_dtype = self.pool.spec.action_array_spec["action"].dtype
        return read(self.pool.observation_space, self.pool.action_space)

    def reset(self) -> Array:
        if not self.envs:
            return self.spaces.observe(self.pool.reset()[0], len(self.ids))
        return np.vstack([self.spaces.observe(e.reset(seed=s)[0]) for e, s in zip(self.envs, self.seeds)])

    def step(self, actions: Array) -> Step:
        """`final_obs` is what the action led to. So is `obs`, unless that env has ended and been reset."""
        self.lengths += 1
        return (self.step_gymnasium if self.envs else self.step_envpool)(self.spaces.env_actions(actions))

    def step_envpool(self, actions: Array) -> Step:
        final_obs, out = self.exchange(actions, self.ids)
        obs, truncated, (ended,) = final_obs, out["trunc"], out["done"].nonzero()
        self.returns += out["info:reward" if self.atari else "reward"]
        if len(ended):  # an ended env's next step is its reset; `reset` would restart a game at a lost life
            obs = final_obs.copy()
            obs[ended] = self.exchange(actions[ended], self.ids[ended])[0]
            for row in np.flatnonzero(out["info:terminated"] | truncated) if self.atari else ended:
                self.end_episode(row, {})
        return Step(obs, final_obs, out["reward"], out["done"] & ~truncated, truncated)

    def exchange(self, actions: Array, ids: Array) -> tuple[Array, dict[str, Array]]:
        """`pool.step` without its Python layer, which takes longer than a small env does."""
        self.pool._send([ids, ids, np.ascontiguousarray(actions, self.action_dtype)])
        return self.spaces.observe((out := dict(zip(self.keys, self.pool._recv())))["obs"], len(ids)), out

    def step_gymnasium(self, actions: Array) -> Step:
        rows = []
        for row, action in enumerate(actions.tolist() if self.spaces.discrete else actions):
            raw, reward, terminated, truncated, info = (env := self.envs[self.ids[row]]).step(action)
            obs = final_obs = self.spaces.observe(raw)[0]  # a copy: reset may write into `raw`
            self.returns[row] += (reward := np.asarray(reward).item())
            if terminated or truncated:
                self.end_episode(row, info)
                obs = self.spaces.observe(env.reset()[0])[0]
            rows.append((obs, final_obs, np.float32(reward), bool(terminated), bool(truncated)))
        return Step(*map(np.array, zip(*rows)))

    def end_episode(self, row: Any, info: dict[str, Any]) -> None:
        own = {f"env/{k}": float(info[k]) for k, x in info.items() if np.isscalar(x) and np.isreal(x)}
        episode = {"charts/episodic_return": self.returns[row], "charts/episodic_length": self.lengths[row]}
        self.episodes.append(episode | own)
        self.returns[row] = self.lengths[row] = 0

    def retire_finished(self) -> None:
        going = self.lengths > 0  # the others' episodes have just ended, and they are stepped no more
        self.ids, self.returns, self.lengths = self.ids[going], self.returns[going], self.lengths[going]

    def close(self) -> None:
        for env in self.envs:
            env.close()
        self.pool = None  # envpool's threads end with its last reference


def evaluation_envs(args: Any, folder: Path, step: int, scores: dict, make: Any = open_envs) -> Iterator[Any]:
    """Numbers of episodes and a new env for each, --eval-envs at a time. In the end it fills `scores` in."""
    ended, scores["eval/cut_off"] = scores.setdefault("episodes", []) if args.evaluate else [], 0
    for first in range(0, args.eval_episodes, args.eval_envs):
        episodes, film = range(args.eval_episodes)[first:][: args.eval_envs], args.capture_video and not first
        seeds = [seed_for(args.seed, "eval", i) for i in episodes]
        with contextlib.closing(make(args, seeds, "film" if film else "eval")) as envs:
            yield from extra("video").film(episodes, envs, folder, step) if film else [(episodes, envs)]
        for row in range(len(envs.ids)):  # an episode that was cut off counts with what it has earned
            envs.end_episode(row, {})
        ended[:], scores["eval/cut_off"] = ended + envs.episodes, scores["eval/cut_off"] + len(envs.ids)
    scores |= {re.sub("^(charts/episodic_)?", "eval/", tag): x for tag, x in average(ended).items()}


def average(rows: Sequence[Mapping[str, float]]) -> Metrics:
    return {tag: np.mean([r[tag] for r in rows if tag in r]) for tag in {k: 0 for row in rows for k in row}}


def named_leaves(tree: Any) -> dict[str, Any]:
    return {keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(tree)}


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=2, default=lambda x: getattr(x, "tolist", x.__str__)()).encode()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Any]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    with optional("exits.replacing", path), path.with_name(".partial").open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


class LiveRun:
    """A run folder in use. `state` is the learner's last good one; `replay` is what --save-replay writes."""

    def __init__(self, args: Any, script: str, state: Any, spaces: Any, replay: Any = None) -> None:
        self.args, self.script, self.spaces, self.replay = args, Path(script), spaces, replay
        self.state, self.step, self.saved, self.signal, self.leads = state, 0, (0, 0), 0, True
        self.evaluations: list[tuple[int, float]] = []  # (step, mean return)
        self.began, self.shown, self.score, self.best_step = time.time(), 0.0, np.nan, -1
        self.timed_from, self.info = (0, self.began), {"format": FORMAT, "script": self.script.stem}
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id:.80}__{args.exp_name:.80}__{args.seed}")
        self.dir = Path(args.resume or args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}")

    def open(self, stack: contextlib.ExitStack) -> None:
        taken = not self.args.resume and any((self.dir / x).exists() for x in ("args.json", "metrics.csv"))
        require(not taken, f"{self.dir} holds a run already; use --resume, or another --run-dir.")
        (self.dir / "checkpoints").mkdir(parents=True, exist_ok=True)
        for name, value in (("run.json", self.info), ("args.json", dataclasses.asdict(self.args))):
            with replacing(self.dir / name) as file:
                file.write(to_json(value))
        events = self.dir / f"events.out.tfevents.{int(self.began)}.cleanpod"
        self.events = RecordWriter(stack.enter_context(events.open("ab", buffering=0)))
        self.csv = stack.enter_context((self.dir / "metrics.csv").open("a", 1, "utf-8", newline=""))
        self.csv.write("" if self.csv.tell() else "step,seconds,tag,value\n")
        self.say(f"run folder: {self.dir}")

    def cycles(self, placement: Any) -> Iterator[Any]:
        """Yields the state until training is over or a signal comes, and saves it when that is due."""
        self.state, every = jax.device_put(self.state, placement), self.args.checkpoint_every
        while not self.signal and (self.evaluation_due or not self.finished):
            is_due = self.step == self.best_step or every and self.step // every > self.saved[0] // every
            if is_due and not self.evaluation_due:
                self.save()
            yield self.state

    @property
    def finished(self) -> Any:
        return self.step >= self.args.total_timesteps

    @property
    def evaluation_due(self) -> bool:
        last, every = self.evaluations[-1][0] if self.evaluations else -1, self.args.eval_every
        is_due = last < 0 or self.finished or every and self.step // every > last // every
        return bool(self.args.eval_episodes and last < self.step and is_due)

    def end_cycle(self, state: Any, steps: int, scalars: Mapping[str, Any], episodes: Any = ()) -> None:
        """Logs a cycle of `steps` env steps, whose state then becomes the good one."""
        step, total, now = self.step + steps, self.args.total_timesteps, time.time()
        speed = (step - self.timed_from[0]) / (now - self.timed_from[1])
        self.record(step, row := {**scalars, **average(episodes), "charts/SPS": speed})
        self.step, self.state, self.score = step, state, row.get("charts/episodic_return", self.score)
        self.timed_from = self.timed_from if self.shown else (step, now)  # the first cycle compiles
        if now - self.shown > (0.2 if sys.stdout.isatty() else 15) or step >= total:
            self.shown, done, left = now, min(1, step / total), max(0, total - step) / speed / 60
            line = f"{done:4.0%}|{'#' * int(10 * done):10}| step {step:,}  return {self.score:.1f}"
            self.say(f"{line.replace('nan', '-')}  {speed:,.0f} steps/s  {left:,.0f} min left", passing=True)

    def log_evaluation(self, scores: Mapping[str, float]) -> None:
        if not self.signal:  # which cuts an evaluation short
            self.record(self.step, scores)
            self.evaluations.append((self.step, float(scores["eval/return"])))
            self.best_step = max(self.evaluations, key=lambda step_and_return: step_and_return[1])[0]
            self.say(f"step {self.step:,}: eval/return {scores['eval/return']:.6g}")

    def record(self, step: int, scalars: Mapping[str, Any]) -> None:
        event, rows = Event(step=step, wall_time=time.time()), []
        for tag, value in zip(scalars, map(float, scalars.values())):
            if tag.startswith(("losses/", "eval/return")) and not np.isfinite(value):
                raise FloatingPointError(f"{tag} is {value} at step {step}")
            event.summary.value.add(tag=tag, simple_value=value)
            rows.append((step, f"{event.wall_time - self.began:.3f}", tag, f"{value:.9g}"))
        self.events.write(event.SerializeToString())
        csv.writer(self.csv, lineterminator="\n").writerows(rows)

    def say(self, message: str, passing: bool = False) -> None:
        start, end = ("\r\033[K", "" if passing else "\n") if sys.stdout.isatty() else ("", "\n")
        print(start + message, end=end, flush=True)

    def save(self) -> None:
        """Writes a checkpoint, unless this very one exists, and keeps only the latest three and the best."""
        if self.saved != (now := (self.step, len(self.evaluations))):
            arrays = jax.device_get(named_leaves(self.state))
            meta: Any = {"format": FORMAT, "step": self.step, "seconds": time.time() - self.began}
            meta |= {"evaluations": self.evaluations, "arrays": sorted(arrays)}
            meta |= {"args": dataclasses.asdict(self.args), "spaces": dataclasses.asdict(self.spaces)}
            with replacing(self.dir / f"checkpoints/step_{self.step:012d}.npz") as file:
                np.savez(file, meta=to_json(meta), **arrays)
            self.saved = now
            for old in sorted(self.dir.glob(f"checkpoints/step_{'[0-9]' * 12}.npz"))[:-3]:
                if int(old.stem.removeprefix("step_")) != self.best_step:
                    old.unlink()


@contextlib.contextmanager
def open_run(args: Any, *inputs: Any, run: Any = None) -> Iterator[LiveRun]:
    """Saves the run however the block ends. After a signal, it then raises SystemExit(128 + signal)."""
    run = run or (full.choose(args) if (full := extra("full_run", needed=False)) else LiveRun)(args, *inputs)
    with contextlib.ExitStack() as stack:
        run.open(stack)
        for number in (signal.SIGINT, signal.SIGTERM):
            with contextlib.suppress(ValueError):  # only the main thread gets signals
                before = signal.signal(number, lambda number, _: setattr(run, "signal", number))
                stack.callback(signal.signal, number, before)
        stack.callback(run.save)
        yield run
    if run.signal:
        sys.exit(128 + run.signal)
