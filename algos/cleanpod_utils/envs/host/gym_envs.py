"""Steps Gymnasium's envs."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ...arrays import with_rows
from ...errors import UsageError, require
from .. import ids
from ..in_jax.plain import takes_a_key
from ..spaces.actions import by_row
from ..spaces.single import MASK, Obs, RawSpaces, Spaces, Step
from . import wrappers
from .base import Episodes, as_number

OLD_API = (
    "It must follow Gymnasium's API, not Gym's: reset(seed=, options=) gives (obs, info), and step gives "
    "(obs, reward, terminated, truncated, info), with a dict as info. gymnasium.utils.env_checker.check_env "
    "finds what is wrong, and shimmy wraps old envs."
)
RECORDERS = ("return_queue", "get_episode_rewards")  # attributes of wrappers that give info["episode"]


def make_env(env_id: str, kwargs: dict[str, Any], stack: contextlib.ExitStack) -> gym.Env[Any, Any]:
    env = ids.make_env(env_id, kwargs)
    hint = "take num_envs, if it gives a VectorEnv" if hasattr(env, "num_envs") else "give one"
    require(
        isinstance(env, gym.Env) or not takes_a_key(env),
        f"{env_id} is written in JAX; train it with anakin_ppo.py or anakin_pqn.py.",
    )
    require(
        isinstance(env, gym.Env), f"{env_id} gave {type(env).__name__}, not a gymnasium.Env; it must {hint}."
    )
    ids.own(env_id, env, stack)
    return env


def raw_spaces_of(
    env_id: str, kwargs: dict[str, Any], stack: contextlib.ExitStack, strip_normalisers: bool
) -> RawSpaces:
    with ids.making(env_id):
        env = make_env(env_id, kwargs, stack)
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=0)
    except TypeError:
        raise UsageError(f"the reset of {env_id} takes no 'seed'. {OLD_API}") from None
    normalisers = wrappers.normalisers_of(env) if strip_normalisers else ()
    env = wrappers.without_normalisers(env) if strip_normalisers else env
    _, info = env.reset(seed=0)
    declared = RawSpaces(env.observation_space, env.action_space, normalisers=normalisers)
    if env.has_wrapper_attr("action_masks"):
        return declared._replace(mask_source="action_masks()", mask=action_masks(env))
    return declared._replace(mask_source="info", mask=info[MASK]) if MASK in (info or {}) else declared


def action_masks(env: gym.Env[Any, Any]) -> Any:
    return env.get_wrapper_attr("action_masks")()


def final_mask(spaces: Spaces, mask: Any) -> np.ndarray:
    """Returns the mask of an episode's last observation. If it is missing or empty, all actions are legal."""
    flags = spaces.all_legal if mask is None else spaces.flags(mask)
    return flags if flags.any(-1).all() else spaces.all_legal


def lost_a_life(before: Any, final: dict[str, Any], after: Any, is_recorded: bool) -> bool:
    """Returns whether a game goes on after a termination, as it does under an EpisodicLife wrapper.

    The arguments are the `info` of the step before, of the step that terminated, and of the reset.
    """
    if "episode" in final:  # a recorder gives that only when the game is over
        return False
    if is_recorded:  # a reset that gives lives back has started a new game
        return 0 < final.get("lives", 0) >= (after or {}).get("lives", 0)
    return 0 < (after or {}).get("lives", 0) == (before or {}).get("lives", 0) - 1


def end_episode(episodes: Episodes, env: int, info: dict[str, Any]) -> None:
    recorded = info.get("episode")  # as by RecordEpisodeStatistics, before any clipping
    if isinstance(recorded, dict) and "r" in recorded:
        episodes.returns[env] = np.asarray(recorded["r"]).item()
    episodes.end(env, info)


class SingleEnvs:
    """Steps some of Gymnasium's envs one after another. `vector.VectorEnvs` has the same methods."""

    def __init__(
        self,
        env_id: str,
        kwargs: dict[str, Any],
        count: int,
        stack: contextlib.ExitStack,
        strip_normalisers: bool,
    ) -> None:
        self.envs = [make_env(env_id, kwargs, stack) for _ in range(count)]
        if strip_normalisers:
            self.envs = [wrappers.without_normalisers(env) for env in self.envs]
        self.metadata = self.envs[0].metadata
        self.render = self.envs[0].render
        self.is_recorded = any(map(self.envs[0].has_wrapper_attr, RECORDERS))

    def reset(self, seeds: Sequence[int]) -> list[Any]:
        return [env.reset(seed=seed) for env, seed in zip(self.envs, seeds)]

    def restart(self, rows: list[int]) -> list[Any]:
        return [self.envs[row].reset() for row in rows]

    def step(self, actions: Any, playing: np.ndarray) -> tuple[dict[int, Any], None]:
        """Returns {row: what env.step gave} for the `playing` envs, and None: no separate score rewards."""
        actions = by_row(actions, len(self.envs))
        return {row: env.step(actions[row]) for row, env in enumerate(self.envs) if playing[row]}, None

    def action_masks(self, rows: Sequence[int]) -> list[Any]:
        return [action_masks(self.envs[row]) for row in rows]

    @contextlib.contextmanager
    def checked(self, env_id: str) -> Iterator[None]:
        """Refuses a step within the block that is not as Gymnasium's is."""
        bare: Any = self.envs[0].unwrapped
        bare_step = bare.step

        def checked_step(action: Any) -> Any:  # beneath all wrappers, which would fail without a word on why
            outcome = bare_step(action)
            require(len(outcome) == 5, f"the step of {env_id} gave {len(outcome)} values. {OLD_API}")
            require(isinstance(outcome[4], dict), f"{env_id} gave {outcome[4]!r} as info. {OLD_API}")
            return outcome

        bare.step = checked_step
        yield
        bare.step = bare_step


class GymEnvs:
    """Turns the steps of `SingleEnvs` or `VectorEnvs` into ours, with their masks and their games' scores."""

    def __init__(
        self,
        make_batch: Callable[..., Any],
        env_id: str,
        kwargs: dict[str, Any],
        spaces: Spaces,
        seeds: Sequence[int],
        episodes: Episodes,
        stack: contextlib.ExitStack,
    ) -> None:
        self.batch = make_batch(env_id, kwargs, len(seeds), stack)
        self.spaces = spaces
        self.fps = self.batch.metadata.get("render_fps") or 30
        self.reset(seeds, episodes)

    def reset(self, seeds: Sequence[int], episodes: Episodes) -> None:
        self.episodes = episodes
        self.latest: list[Any] = self.batch.reset(seeds)  # each env's raw observation and info
        self.obs = self.observe(range(len(seeds)))

    def masks(self, rows: Sequence[int]) -> list[Any]:
        if self.spaces.mask == "action_masks()":
            return self.batch.action_masks(rows)
        if self.spaces.mask == "observation":
            return [self.latest[row][0][MASK] for row in rows]
        return [self.latest[row][1].get(MASK) for row in rows] if self.spaces.mask else []

    def observe(self, rows: Sequence[int]) -> Obs:
        masks = [self.spaces.legal(mask) for mask in self.masks(rows)]
        return self.spaces.observe_each([self.latest[row][0] for row in rows], masks)

    def step(self, actions: np.ndarray) -> Step:
        count = len(self.latest)
        reward = np.zeros(count)
        terminated = np.zeros(count, bool)
        truncated = np.zeros(count, bool)
        ended = {}  # their `info` before this step
        outcomes, scored = self.batch.step(self.spaces.env_actions(actions), self.episodes.playing)
        for row, (raw, earned, is_over, is_cut, info) in outcomes.items():
            reward[row] = earned if isinstance(earned, float) else as_number(earned)
            if is_over or is_cut:
                terminated[row] = is_over
                truncated[row] = is_cut
                ended[row] = self.latest[row][1]
            self.latest[row] = raw, info
        self.episodes.add(reward if scored is None else scored)
        self.obs = final_obs = self.observe_final(ended, terminated) if ended else self.observe(range(count))
        if ended:
            self.restart(ended, terminated)
        return Step(self.obs, final_obs, reward.astype(np.float32), terminated, truncated)

    def observe_final(self, ended: dict[int, Any], terminated: np.ndarray) -> Obs:
        masks = [
            final_mask(self.spaces, None if terminated[row] else mask)
            if row in ended
            else self.spaces.legal(mask)
            for row, mask in enumerate(self.masks(range(len(self.latest))))
        ]
        return self.spaces.observe_each([raw for raw, _ in self.latest], masks, terminated)

    def restart(self, ended: dict[int, Any], terminated: np.ndarray) -> None:
        """Resets the envs that have `ended`, and scores their games unless only a life was lost."""
        rows = list(ended)
        if (
            self.episodes.once
            and len(self.latest) == 1
            and "lives" not in (ended[0] or {}) | self.latest[0][1]
        ):
            end_episode(self.episodes, 0, self.latest[0][1])
            return  # evaluation resets it next; a second reset would skip an episode of a data set
        for row, first in zip(rows, self.batch.restart(rows)):
            _, final = self.latest[row]
            self.latest[row] = first
            if not (terminated[row] and lost_a_life(ended[row], final, first[1], self.batch.is_recorded)):
                end_episode(self.episodes, row, final)
        self.obs = with_rows(self.obs, rows, self.observe(rows))

    def render(self) -> Any:
        return self.batch.render()
