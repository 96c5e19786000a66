"""Finds the host env that the flags name, tries it, and refuses what could not work."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import gymnasium as gym
import numpy as np

from ..errors import UsageError, no_exit_by_the_env, require
from ..flags.checks import require_range
from ..flags.declared import BaseArgs, HostArgs, HostEnvArgs, TeamArgs, spelled
from ..flags.saving import env_of, saved_form
from ..machine.rngs import isolated_global_rngs
from . import gym_envs, ids, observations, pool, rivalry, teams, vector
from .host import Episodes, HostEnv, StackedEnvs
from .spaces import MASK, Offer, Spaces
from .workers import WorkerEnvs

Args = TypeVar("Args", bound=HostEnvArgs)
Team = TypeVar("Team", bound=TeamArgs)
ATARI_SHAPES = ("img_height", "img_width", "stack_num", "gray_scale", "full_action_space")  # options


class Saved(Protocol):
    """A checkpoint. Its network reads the env as it did in training."""

    @property
    def spaces(self) -> Any: ...

    @property
    def meta(self) -> dict[str, Any]: ...

    @property
    def is_source(self) -> bool: ...


def is_new_env(args: BaseArgs, saved: Saved | None) -> bool:
    """Unless a saved run goes on with its own, which nothing that it has been through may refuse."""
    return not saved or saved.is_source or env_of(saved.meta["args"]) != env_of(saved_form(args))


def as_saved(args: BaseArgs, spaces: Any, saved: Saved | None) -> Any:
    """The env's spaces as the saved network has them. It plays within wider bounds, but cannot train."""
    if not saved:
        return spaces
    cure = "a team and a single agent cannot share a network; give --init-from a run of this script."
    require(type(spaces) is type(saved.spaces), cure)
    trained = spaces.as_trained(saved.spaces)
    if not args.evaluate and is_new_env(args, saved):
        try:
            trained.as_trained(spaces)
        except UsageError:
            raise UsageError(
                "the env's actions have wider bounds than the saved network can reach; give it the old "
                "ones, as gymnasium.wrappers.RescaleAction does, or train from scratch."
            ) from None
    return trained


def find_env(
    args: Args, saved: Saved | None, atari: Mapping[str, Any] = {}, factored: bool = True
) -> tuple[Args, HostEnv]:
    """The env, and a copy of `args` with what was found of it.

    `atari` has options for envpool's Atari games, over which --env-kwargs wins. An action of several choices
    is one choice among their combinations, unless `factored`.
    """
    if saved:  # whose network needs the frames that it had
        atari = {key: x for key, x in atari.items() if key not in ATARI_SHAPES}
        atari |= {key: x for key, x in saved.meta["args"]["env_kwargs"].items() if key in ATARI_SHAPES}
    with ids.making(args.env_id):
        args = with_backend(args, dict(atari))
    take_over = not args.keep_normalisers
    adapter: Any = pool.PoolEnvs
    offer_of = pool.offer_of
    if args.env_backend != "envpool":
        batch: Any = functools.partial(gym_envs.SingleEnvs, take_over=take_over)
        offer_of = gym_envs.offer_of
        if vector.is_vector(args.env_id, args.env_kwargs):
            with ids.making(args.env_id):
                clips = vector.clips_rewards(args.env_id, args.env_kwargs)
            batch = functools.partial(vector.VectorEnvs, clips=clips)
            offer_of = vector.offer_of
        adapter = functools.partial(gym_envs.GymEnvs, batch)

    def read(offer: Offer) -> Spaces:
        return Spaces.of(
            offer, args.obs_layout, args.frame_stack, args.action_mask is not False, factored, not saved
        )

    def spaces_with(kwargs: dict[str, Any]) -> Spaces:
        with contextlib.ExitStack() as stack:
            return read(offer_of(args.env_id, kwargs, stack, take_over))

    with no_exit_by_the_env(), isolated_global_rngs(0):
        with contextlib.ExitStack() as first:
            offer = offer_of(args.env_id, args.env_kwargs, first, take_over)
            if not needs_two(args):
                first.close()
            env = settle(args, adapter, read(offer), saved, spaces_with)
            if env.in_python:
                env = dataclasses.replace(env, is_reusable=not offer.resets_itself)
                try_another(args, env, offer)
        require_rendering(args, env)
    cure = "--action-mask needs action_masks(), or action_mask in info or the observation; leave it out."
    require(env.spaces.mask or not args.action_mask, cure)
    if isinstance(offer.observation, gym.spaces.Dict) and args.obs_layout != observations.FIRST_RULES:
        for key in (key for key, space in offer.observation.items() if observations.is_text(space, [key])):
            print(f"observation[{key!r}] is text, and is left out")
    if offer.normalisers:
        print(f"normalising wrappers are taken off, for {' and '.join(map(spelled, offer.normalisers))}")
    env = dataclasses.replace(env, normalisers=offer.normalisers)
    taken_over = [flag for flag in offer.normalisers if flag in vars(args) and flag not in args.given]
    found: Any = dict.fromkeys(taken_over, True) | {
        "given": (*args.given, *taken_over)
    }  # so that no preset wins
    return dataclasses.replace(args, action_mask=bool(env.spaces.mask), **found), env


def find_team(args: Team, saved: Saved | None, centralized: bool) -> tuple[Team, HostEnv]:
    """As `find_env`, for several agents. If `centralized`, observations have more for the critic."""
    require(args.env_backend != "envpool", "envpool runs no teams; leave out --env-backend.")
    with no_exit_by_the_env(), isolated_global_rngs(0):
        spaces = teams.spaces_of(args, args.env_kwargs, centralized)
        adapter = functools.partial(
            teams.TeamEnvs, opponents=args.opponents, take_over=not args.keep_normalisers
        )
        env = settle(args, adapter, spaces, saved, lambda kwargs: teams.spaces_of(args, kwargs, centralized))
        with env.for_a_try() as envs, env.for_a_try() if needs_two(args) else contextlib.nullcontext():
            if spaces.masked or not spaces.has_masks:  # or the step may be illegal
                uniform = np.random.default_rng(0).random(envs.obs.mask.shape)
                envs.step(env.spaces.random_actions(envs.obs, uniform))
            team: Any = envs.envs if isinstance(envs, StackedEnvs) else envs
            env = dataclasses.replace(env, time_limit=team.time_limit, is_reusable=True)
        require_rendering(args, env)
        args = rivalry.with_rivalry(args, spaces, functools.partial(random_returns, env))
    return dataclasses.replace(args, action_mask=spaces.masked), env


def random_returns(env: HostEnv) -> np.ndarray | None:
    """Returns [episodes, agents] of random play, or None if a turn-based game paid nothing, as in a draw."""
    rng = np.random.default_rng(0)
    has_paid = False
    with env.for_a_try() as envs:
        for _ in range(rivalry.STEPS if env.spaces.masked or not env.spaces.has_masks else 0):
            step = envs.step(env.spaces.random_actions(envs.obs, rng.random(envs.obs.mask.shape)))
            has_paid |= step.reward.any()
            if len(envs.episodes.ended) == rivalry.EPISODES:
                break
        if not envs.episodes.ended:  # then what the first has earned counts
            envs.episodes.end(0, {})
    if env.spaces.turn_based and not has_paid:
        return None
    tags = [f"agent/{agent}/episodic_return" for agent in env.spaces.agents]
    return np.array([[episode[tag] for tag in tags] for episode in envs.episodes.ended])


def with_backend(args: Args, atari: dict[str, Any]) -> Args:
    """With the library that runs the env, and its id and options there."""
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


def settle(
    args: HostEnvArgs, adapter: Any, spaces: Any, saved: Saved | None, spaces_with: Callable[..., Any]
) -> HostEnv:
    """`spaces_with` gives the env's spaces under other options."""
    spaces = as_saved(args, spaces, saved)
    if args.eval_env_kwargs:
        other = spaces_with(args.env_kwargs | args.eval_env_kwargs)
        try:
            other.as_trained(spaces)
        except UsageError as error:
            raise UsageError(f"--eval-env-kwargs changes the env's spaces: {error}") from None
    in_python = args.env_backend != "envpool"
    is_small = in_python or ids.family(args.env_id) in ("classic_control", "toy_text")  # or about 1 MB
    if args.num_envs and not args.evaluate:
        require_range("num_envs", args.num_envs, 1, (100_000 if is_small else 10_000) * args.num_processes)
    in_main = args.env_id.startswith("__main__:")  # which no other process can import
    worker = WorkerEnvs if isinstance(args, HostArgs) and args.worker_processes and not in_main else None
    return HostEnv(adapter, args.env_id, args.env_kwargs, args.eval_env_kwargs, spaces, (), in_python, worker)


def needs_two(args: HostEnvArgs) -> bool:
    """Whether two envs will be open at once."""
    if args.evaluate:
        return min(args.eval_episodes, args.eval_envs or 1) > 1
    return args.eval_episodes > 0 or args.num_envs != 1


def try_another(args: HostEnvArgs, env: HostEnv, offer: Offer) -> None:
    with contextlib.ExitStack() as stack:
        try:
            envs: Any = env.adapter(env.env_id, env.kwargs, env.spaces, [0], Episodes(1), stack)
        except Exception as error:
            if isinstance(error, UsageError | FloatingPointError) or not needs_two(args):
                raise
            raise UsageError(
                f"a second {args.env_id} cannot be opened beside the first ({error}). If the simulator "
                "allows only one, train with --num-envs 1 --eval-episodes 0."
            ) from None
        has_mask = offer.mask_source or MASK in getattr(offer.observation, "spaces", ())
        if has_mask and not env.spaces.mask:
            return  # as a step may be illegal
        is_single = isinstance(envs.batch, gym_envs.SingleEnvs)
        with envs.batch.checked(env.env_id) if is_single else contextlib.nullcontext():
            envs.step(env.spaces.random_actions(envs.obs, np.random.default_rng(0)))
        is_late = MASK in (envs.latest[0][1] or {}) and not has_mask
        cure = "the info of step has an action mask, but not that of reset; add it, or use --no-action-mask."
        require(not is_late or args.action_mask is False, cure)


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
        problem = pool.problem_with(args.env_id, {"render_mode": "rgb_array"}).replace(
            "it crashed", "it needs OpenGL"
        )
    cure = 'Make render_mode="rgb_array" work, or leave out --capture-video.'
    require(not problem, f"{args.env_id} cannot render here ({problem}). {cure}")
