"""What every script needs and no algorithm decides: flags, envs, the run folder, playing episodes.

For host envs a `main` has this shape, and docs/forking.md has a whole one. For JAX envs, see anakin_pqn.py.

    args, saved = utils.start(args, __file__)      # and the checkpoint to resume, evaluate or start from
    args, env = utils.find_env(args, saved)        # env.for_training(seeds).step(actions)
    args = utils.fill_defaults(args, env.spaces.kind, DEFAULTS)
    if args.evaluate:
        return utils.evaluate_saved(args, saved, env, player)
    state = utils.warm_start(args, saved, state, "policy")     # for --init-from
    with utils.Run(args, __file__, state, env.spaces) as run:  # resumes into run.state; saves however it ends
        ...  # if run.evaluation_due: run.evaluate(env, player); if run.finished: break; run.end_cycle(...)
    return run.result()
"""

# ruff: noqa: F401, I001

# Flags. A script's Args extend the classes whose flags it honours.
from .flags.declared import BaseArgs  # the env, the run folder, evaluation. All of those below have them too
from .flags.declared import JaxArgs, HostEnvArgs  # for envs in JAX, with many seeds; for envs on the host
from .flags.declared import RunArgs  # presets, learner devices and jobs
from .flags.declared import CnnArgs, OpponentArgs  # for --bfloat16; for several agents
from .flags.declared import HostArgs, TeamArgs  # HostEnvArgs, RunArgs and actor threads; and with opponents
from .flags.declared import Count, Fraction, Positive, Size, Steps, Weight  # numbers with a range
from .flags.declared import AUTO, Usual  # AUTO is a default that depends on the env
from .flags.merging import fill_defaults
from .flags.parsing import parse_flags
from .flags.tracing import traced  # the flags for compiled code, whose floats change with no new compilation
from .run.command import cli
from .run.launch import start, with_precision

# Envs. A network gets an Obs(vector, image, mask), and gives indices or numbers in [-1, 1].
from .envs.host.find import find_env, find_team
from .envs.host.base import Envs, Episode, HostEnv, seed_for
from .envs.in_jax.base import JaxEnv, JaxEnvs
from .envs.in_jax.find import find_jax_env, find_jax_team
from .envs.spaces.single import Obs, Spaces, Step
from .envs.spaces.team import TeamSpaces
from .envs.host.wrappers import without_normalisers

# What several methods use: running moments, the rings of a replay, and held random actions.
from .learn.moments import Moments, batch_moments, merge_moments, no_moments, standardise, update_moments
from .learn.moments import channels_last, no_obs_moments, normalised, prepare, update_obs_moments
from .learn.moments import returns_so_far
from .learn.replay import make_rings, stored_form
from .learn.held_noise import HeldNoise

# The run folder.
from .run.checkpoints import Checkpoint, load_checkpoint
from .run.loading import load_policy, saved_policy, state_shapes
from .run.run import Hook, Run
from .run.warm_start import require_as_begun, warm_start

# Playing. A script says how as a Player, which serves evaluation, `load_policy` and export.
from .play.evaluation import Evaluation
from .play.opponents import with_opponents
from .play.policy import Noise, Player, SavedPolicy, SavedTeamPolicy
from .play.video import recording
from .run.outcome import Result, evaluate_saved, report

# Anakin's state is Agents, one for each seed. They train in chunks of cycles, with the host in between.
from .play.seeds import Agents, for_each_seed, repeat_cycle
from .run.chunks import end_chunk, evaluate_agents, evaluate_saved_agents, next_chunk, policy_of_seed
from .run.chunks import fit_threads_to_env

# Refusing bad input. A UsageError ends a command with its message and status 2.
from .errors import UsageError, require
from .machine.limits import bytes_of, require_memory, require_multiple

# Arrays and devices.
from .arrays import Array, Tree, merge_axes, named_leaves, stack, take
from .run.diagnostics import require_finite
from .machine.calls import bind, bind_and_fetch  # jit with cheaper calls
from jax import jit as quick_jit  # the name that copies of the scripts of 0.3 use
from .machine.cpu import can_use_cpu, fit_threads, make_cpu_devices
