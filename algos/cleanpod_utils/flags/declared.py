"""Declares the flags that scripts have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

# A tuple beside a flag's type is its range: the lowest, the highest, and whether the lowest is excluded.
MOST = 10**15  # a float holds any count up to this
Count = Annotated[int, (1, MOST)]
Steps = Annotated[int, (0, MOST)]
Size = Annotated[int, (1, 1_000_000)]  # of a layer
Fraction = Annotated[float, (0, 1)]
Weight = Annotated[float, (0, MOST)]
Positive = Annotated[float, (0, MOST, True)]

Layout = Literal["auto", "vector", "chw", "hwc"]

EVAL_ENVS = 100  # the default of --eval-envs, where every env takes its episode from its seed
Usual = float  # r2d2.py of 0.3 wraps a default in this
AUTO: Any = None  # the default of a flag that is chosen once the env is known


class RecordsKeywords(type):
    """Makes `Args(gamma=0.99)` note in `given` that gamma was given, even if that is its default."""

    def __call__(cls, *values: Any, **keywords: Any) -> Any:
        args = super().__call__(*values, **keywords)
        if "given" not in keywords:  # `dataclasses.replace` names every field
            args.given = tuple(name for name, x in keywords.items() if x is not AUTO)
        return args


@dataclass(kw_only=True)
class BaseArgs(metaclass=RecordsKeywords):
    """Holds the flags of every script. A script's Args extend this class, or some of those below."""

    env_id: str = "CartPole-v1"
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # options for the env
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)  # options that differ in evaluation
    action_mask: bool = AUTO  # take only actions that the env's mask allows; by default if it has one
    obs_layout: Literal[Layout, "format-1"] = "auto"  # how to read a 2-D or 3-D Box
    seed: Annotated[int, (0, 2**31 - 1)] = 1  # of the network, the envs and all noise
    total_timesteps: Count = 1_000_000  # env steps over all envs, rounded up to a whole cycle
    num_envs: Count = AUTO

    exp_name: str = AUTO  # names the run; by default after the script
    run_dir: str | None = None  # by default runs/<env>__<name>__<seed>__<time>
    resume: str | None = None  # go on with the run in this folder; flags given beside it win
    auto_resume: bool = False  # with --run-dir: start, or go on if the run exists
    init_from: str | None = None  # start a new run from the networks and normalisers in this folder
    checkpoint_every: Steps = 100_000  # steps; also at the end, on a signal and at each best evaluation

    evaluate: str | None = None  # play the policy saved in this folder and train nothing
    best: bool = False  # with --evaluate or --init-from: the best policy instead of the latest
    episodes_csv: str | None = None  # with --evaluate: write each episode's return to this file
    deterministic: bool = False  # evaluate with the most likely or best action, never a random one
    eval_episodes: Annotated[int, (0, 100_000)] = 10  # per evaluation; 0 turns it off
    eval_envs: Annotated[int, (1, 10_000)] = AUTO  # that play at once: 100, but 1 of an env in Python
    eval_every: Steps = 100_000  # steps; also before training and at the end
    eval_max_steps: Annotated[int, (1, 10**9)] = 27_000  # an evaluation episode is cut off here
    target_return: float | None = None  # stop when an evaluation reaches this
    patience: Count | None = None  # stop after this many evaluations in a row without a higher score
    capture_video: bool = False  # save one episode of each evaluation under videos/

    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanpod"  # with --track
    wandb_entity: str | None = None  # with --track

    given: tuple[str, ...] = ()  # no flag: the names of those that the user set, even if to their defaults
    sources: dict[str, Any] = field(default_factory=dict)  # no flag: which runs they named; see sources.py

    # These are flags only in RunArgs.
    preset = "default"
    num_processes = 1
    process_id = 0


@dataclass(kw_only=True)
class RunArgs(BaseArgs):
    """Adds the flags of a script that has presets, and spreads over devices and processes."""

    preset: str = "default"
    learner_device_ids: tuple[int, ...] = AUTO  # by default all that share the work; virtual on a CPU

    coordinator: str | None = None  # HOST:PORT of process 0, to run as one job over several processes
    num_processes: Count = 1  # in that job
    process_id: Steps = 0  # this one's, from 0
    slurm: bool = False  # take those three from SLURM's variables
    join_timeout: Annotated[int, (1, 10**6)] = 60  # seconds to wait for the other processes


@dataclass(kw_only=True)
class CnnArgs(BaseArgs):
    """Adds the flag of a script that has a convolutional network."""

    bfloat16: bool = AUTO  # train the CNN in half precision; by default on images, where that is faster


@dataclass(kw_only=True)
class JaxArgs(BaseArgs):
    """Adds the flags of a script whose envs are written in JAX, and whose state is `Agents`."""

    num_seeds: Count = 1  # independent agents, with the seeds --seed, --seed + 1 and so on
    num_steps: Count = AUTO  # per env in a rollout
    chunk_cycles: Count = AUTO  # cycles between visits to the host, which logs and answers signals
    eval_seed: int | None = None  # with --evaluate: play this seed alone


@dataclass(kw_only=True)
class HostEnvArgs(BaseArgs):
    """Adds the flags of a script whose envs run on the host."""

    env_backend: Literal["auto", "envpool", "gymnasium"] = "auto"  # auto takes envpool if it has the id
    keep_normalisers: bool = False  # no flag: runs of formats 1 and 2 leave Gymnasium's Normalize wrappers on
    frame_stack: Annotated[int, (1, 1000)] = 1  # the network sees this many of the latest observations


@dataclass(kw_only=True)
class HostArgs(HostEnvArgs, RunArgs):
    """Adds the flags of a script that steps host envs in actor threads."""

    policy_lag: Annotated[int, (0, 1)] = AUTO  # 0: actors and learner take turns; 1: they overlap
    num_actor_threads: Count = 1  # per actor device
    actor_device_ids: tuple[int, ...] = AUTO  # by default one CPU device, or a quarter of the accelerators
    cpu_actors: bool = AUTO  # act on the CPU beside accelerators that learn; by default if there is no image
    worker_processes: bool = False  # each actor thread steps its envs in a process of its own


@dataclass(kw_only=True)
class OpponentArgs(BaseArgs):
    """Adds the flags of a multi-agent script."""

    opponents: tuple[str, ...] = ()  # agents that do not learn, and whose rewards count in no score
    opponent_policy: str = "random"  # how they play: at random, or as the latest policy in this run folder
    eval_opponent_policy: str = AUTO  # whom each agent meets in evaluation: self, random or a run folder
    zero_sum: bool = AUTO  # the agents only compete; by default, some random episodes decide
    untrained: tuple[str, ...] = ()  # no flag: the agents that have been opponents all along


@dataclass(kw_only=True)
class TeamArgs(OpponentArgs, HostArgs):
    """Holds the flags of a multi-agent script whose envs run on the host."""


Defaults = Mapping[str, tuple[Any, ...]]  # a row for each flag, under a row "kind" that heads the columns
Presets = Mapping[str, Any]  # what each changes; "gpu pixels" is for that kind of env alone

OPTIONS = ("env_kwargs", "eval_env_kwargs")
NOTES = {"given", "sources", "untrained"}  # what a launch finds out about the flags
PATHS = {"run_dir", "resume", "evaluate", "episodes_csv"}
JOB = {"coordinator", "num_processes", "process_id", "slurm", "join_timeout"}
LAYOUT = {"actor_device_ids", "learner_device_ids", "num_actor_threads", "worker_processes", "cpu_actors"}
LAYOUT |= {"bfloat16"}
LAUNCH = PATHS | JOB | LAYOUT | {"auto_resume"}  # never restored from a folder
OPPONENTS = {"opponents", "opponent_policy", "eval_opponent_policy"}
SOURCE = {"init_from", "best"}
LOGGING = {"exp_name", "checkpoint_every", "eval_every", "capture_video", "track"}
LOGGING |= {"wandb_project_name", "wandb_entity"}
# These differ from run to run of a sweep. Compiled code that could read them would be compiled for each.
NOT_COMPILED = (LAUNCH - LAYOUT) | SOURCE | LOGGING | NOTES | {*OPTIONS, "target_return", "patience"}
NOT_COMPILED |= OPPONENTS | {"num_actor_threads", "worker_processes", "env_backend"}
EVALUATION = {"deterministic", "eval_episodes", "eval_envs", "eval_max_steps"}  # compiled only with JAX envs


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")
