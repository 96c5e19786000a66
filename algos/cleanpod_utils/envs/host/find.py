"""Finds the host env that the flags name, tries it, and refuses what could not work."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from ...errors import UsageError, no_exit_by_the_env, require
from ...flags.checks import require_range
from ...flags.declared import HostArgs, HostEnvArgs, TeamArgs, spelled
from ...machine.rngs import isolated_global_rngs
from .. import ids, zero_sum
from ..spaces import observations
from ..spaces.matching import Saved, evaluation_spaces, spaces_for_run
from ..spaces.single import MASK, RawSpaces, Spaces
from . import gym_envs, pool, teams, vector
from .base import Episodes, HostEnv, StackedEnvs
from .workers import WorkerEnvs

ATARI_SHAPES = ("img_height", "img_width", "stack_num", "gray_scale", "full_action_space")  # options


def find_env[Args: HostEnvArgs](
    args: Args, saved: Saved | None, atari: Mapping[str, Any] = {}, factored: bool = True
) -> tuple[Args, HostEnv]:
    """Returns a copy of `args` with what was found out about the env, and the env.

    `atari` has options for envpool's Atari games, over which --env-kwargs wins. An action of several choices
    is one choice among their combinations, unless `factored`.
    """
    if saved:  # whose network needs the frames that it had
        atari = {key: x for key, x in atari.items() if key not in ATARI_SHAPES}
        atari |= {key: x for key, x in saved.meta["args"]["env_kwargs"].items() if key in ATARI_SHAPES}
    with ids.making(args.env_id):
        args = with_backend(args, dict(atari))
    strip_normalisers = not args.keep_normalisers
    adapter: Any = pool.PoolEnvs
    raw_spaces_of = pool.raw_spaces_of
    if args.env_backend != "envpool":
        batch: Any = functools.partial(gym_envs.SingleEnvs, strip_normalisers=strip_normalisers)
        raw_spaces_of = gym_envs.raw_spaces_of
        if vector.is_vector(args.env_id, args.env_kwargs):
            with ids.making(args.env_id):
                clips = vector.clips_rewards(args.env_id, args.env_kwargs)
            batch = functools.partial(vector.VectorEnvs, clips=clips)
            raw_spaces_of = vector.raw_spaces_of
        adapter = functools.partial(gym_envs.GymEnvs, batch)

    def read(declared: RawSpaces) -> Spaces:
        return Spaces.of(
            declared, args.obs_layout, args.frame_stack, args.action_mask is not False, factored, not saved
        )

    def spaces_with(kwargs: dict[str, Any]) -> Spaces:
        with contextlib.ExitStack() as stack:
            return read(raw_spaces_of(args.env_id, kwargs, stack, strip_normalisers))

    with no_exit_by_the_env(), isolated_global_rngs(0):
        with contextlib.ExitStack() as first:
            declared = raw_spaces_of(args.env_id, args.env_kwargs, first, strip_normalisers)
            if not needs_two_envs(args):
                first.close()
            env = build_host_env(args, adapter, read(declared), saved, spaces_with)
            if env.in_python:
                env = dataclasses.replace(env, is_reusable=not declared.resets_itself)
                check_second_env(args, env, declared)
        require_rendering(args, env)
    hint = "--action-mask needs action_masks(), or action_mask in info or the observation; leave it out."
    require(env.spaces.mask or not args.action_mask, hint)
    if isinstance(declared.observation, gym.spaces.Dict) and args.obs_layout != observations.FORMAT_1_LAYOUT:
        for key in (key for key, space in declared.observation.items() if observations.is_text(space, [key])):
            print(f"observation[{key!r}] is text, and is left out")
    if declared.normalisers:
        print(f"normalising wrappers are taken off, for {' and '.join(map(spelled, declared.normalisers))}")
    env = dataclasses.replace(env, normalisers=declared.normalisers)
    taken_over = [flag for flag in declared.normalisers if flag in vars(args) and flag not in args.given]
    found: Any = dict.fromkeys(taken_over, True) | {
        "given": (*args.given, *taken_over)
    }  # so that no preset wins
    return dataclasses.replace(args, action_mask=bool(env.spaces.mask), **found), env


def find_team[Team: TeamArgs](args: Team, saved: Saved | None, centralized: bool) -> tuple[Team, HostEnv]:
    """Does what `find_env` does, for several agents. If `centralized`, the critic gets more inputs."""
    require(args.env_backend != "envpool", "envpool runs no teams; leave out --env-backend.")
    with no_exit_by_the_env(), isolated_global_rngs(0):
        spaces = teams.spaces_of(args, args.env_kwargs, centralized)
        adapter = functools.partial(
            teams.TeamEnvs, opponents=args.opponents, strip_normalisers=not args.keep_normalisers
        )
        env = build_host_env(
            args, adapter, spaces, saved, lambda kwargs: teams.spaces_of(args, kwargs, centralized)
        )
        with env.for_a_try() as envs, env.for_a_try() if needs_two_envs(args) else contextlib.nullcontext():
            if spaces.masked or not spaces.has_masks:  # or the step may be illegal
                envs.step(env.spaces.random_actions(envs.obs, np.random.default_rng(0)))
            team: Any = envs.envs if isinstance(envs, StackedEnvs) else envs
            env = dataclasses.replace(env, time_limit=team.time_limit, is_reusable=True)
        require_rendering(args, env)
        args = zero_sum.with_zero_sum(args, spaces, functools.partial(random_returns, env))
    return dataclasses.replace(args, action_mask=spaces.masked), env


def random_returns(env: HostEnv) -> np.ndarray | None:
    """Returns [episodes, agents] of random play, or None if a turn-based game paid nothing, as in a draw."""
    rng = np.random.default_rng(0)
    has_paid = False
    with env.for_a_try() as envs:
        for _ in range(zero_sum.STEPS if env.spaces.masked or not env.spaces.has_masks else 0):
            step = envs.step(env.spaces.random_actions(envs.obs, rng))
            has_paid |= step.reward.any()
            if len(envs.episodes.ended) == zero_sum.EPISODES:
                break
        if not envs.episodes.ended:  # then what the first has earned counts
            envs.episodes.end(0, {})
    if env.spaces.turn_based and not has_paid:
        return None
    tags = [f"agent/{agent}/episodic_return" for agent in env.spaces.agents]
    return np.array([[episode[tag] for tag in tags] for episode in envs.episodes.ended])


def with_backend[Args: HostEnvArgs](args: Args, atari: dict[str, Any]) -> Args:
    """Returns `args` with the library that runs the env, and with the env's id and options there."""
    env_id, kwargs = args.env_id, args.env_kwargs
    if ":" in env_id or args.env_backend == "gymnasium":
        require(
            args.env_backend != "envpool", "envpool cannot run an env of your own; leave out --env-backend."
        )
        if re.search(ids.ALE_ID, env_id) and ":" not in env_id:
            ids.import_user_module("ale_py")  # which registers its ids
        return dataclasses.replace(args, env_backend="gymnasium")
    known = ids.import_envpool().list_all_envs()
    if env_id not in known and (match := ids.in_envpool(env_id)):
        env_id, implied = match
        kwargs = implied | kwargs
        implied = {key: kwargs[key] for key in implied}
        print(f"{args.env_id} is envpool's {env_id}" + (f", with {json.dumps(implied)}" if implied else ""))
    if env_id in known:
        pool.require_options(env_id, kwargs | args.eval_env_kwargs)
        kwargs = atari | kwargs if ids.family(env_id) == "atari" else kwargs
        return dataclasses.replace(args, env_backend="envpool", env_id=env_id, env_kwargs=kwargs)
    if args.env_backend == "auto" and env_id in gym.registry:
        return dataclasses.replace(args, env_backend="gymnasium")
    raise ids.unknown_env(env_id, [*known, *(gym.registry if args.env_backend == "auto" else ())])


def build_host_env(
    args: HostEnvArgs, adapter: Any, spaces: Any, saved: Saved | None, spaces_with: Callable[..., Any]
) -> HostEnv:
    """Checks the spaces and the number of envs. `spaces_with` gives the spaces under other env options."""
    spaces = spaces_for_run(args, spaces, saved)
    if args.eval_env_kwargs:
        evaluation_spaces(spaces_with(args.env_kwargs | args.eval_env_kwargs), spaces)
    in_python = args.env_backend != "envpool"
    is_small = in_python or ids.family(args.env_id) in ("classic_control", "toy_text")  # or about 1 MB
    if args.num_envs and not args.evaluate:
        require_range("num_envs", args.num_envs, 1, (100_000 if is_small else 10_000) * args.num_processes)
    in_main = args.env_id.startswith("__main__:")  # which no other process can import
    worker = WorkerEnvs if isinstance(args, HostArgs) and args.worker_processes and not in_main else None
    return HostEnv(adapter, args.env_id, args.env_kwargs, args.eval_env_kwargs, spaces, (), in_python, worker)


def needs_two_envs(args: HostEnvArgs) -> bool:
    """Returns whether two envs will be open at once."""
    if args.evaluate:
        return min(args.eval_episodes, args.eval_envs or 1) > 1
    return args.eval_episodes > 0 or args.num_envs != 1


def check_second_env(args: HostEnvArgs, env: HostEnv, declared: RawSpaces) -> None:
    """Opens another env and takes one random step, to refuse a broken env before training starts."""
    with contextlib.ExitStack() as stack:
        try:
            envs: Any = env.adapter(env.env_id, env.kwargs, env.spaces, [0], Episodes(1), stack)
        except Exception as error:
            if isinstance(error, UsageError | FloatingPointError) or not needs_two_envs(args):
                raise
            raise UsageError(
                f"a second {args.env_id} cannot be opened beside the first ({error}). If the simulator "
                "allows only one, train with --num-envs 1 --eval-episodes 0."
            ) from None
        has_mask = declared.mask_source or MASK in getattr(declared.observation, "spaces", ())
        if has_mask and not env.spaces.mask:
            return  # as a step may be illegal
        is_single = isinstance(envs.batch, gym_envs.SingleEnvs)
        with envs.batch.checked(env.env_id) if is_single else contextlib.nullcontext():
            envs.step(env.spaces.random_actions(envs.obs, np.random.default_rng(0)))
        is_late = MASK in (envs.latest[0][1] or {}) and not has_mask
        hint = "the info of step has an action mask, but not that of reset; add it, or use --no-action-mask."
        require(not is_late or args.action_mask is False, hint)


def require_rendering(args: HostEnvArgs, env: HostEnv) -> None:
    if not args.capture_video:
        return
    if env.in_python:
        try:
            with contextlib.closing(env.for_evaluation([[0]], render=True)) as batches:
                problem = "" if np.ndim(next(batches).render()) == 3 else "render() gave no RGB image"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    else:
        problem = pool.error_in_subprocess(args.env_id, {"render_mode": "rgb_array"}).replace(
            "it crashed", "it needs OpenGL"
        )
    hint = 'Make render_mode="rgb_array" work, or leave out --capture-video.'
    require(not problem, f"{args.env_id} cannot render here ({problem}). {hint}")
