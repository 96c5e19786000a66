"""Defines how an agent plays, and a saved policy that takes the env's own observations."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from ..arrays import Array, Tree, where
from ..envs.spaces.actions import by_row
from ..envs.spaces.single import Obs, Spaces
from ..errors import require, warn


@dataclasses.dataclass(frozen=True)
class Noise:
    """Draws a `Player`'s noise, on the host or in compiled code."""

    distribution: Literal["uniform", "normal", "gumbel"]
    shape: tuple[int, ...]  # for one env

    def __call__(self, rngs: Sequence[np.random.Generator]) -> np.ndarray:
        return np.array([getattr(rng, self.distribution)(size=self.shape) for rng in rngs], np.float32)

    def for_steps(self, steps: int, rngs: Sequence[np.random.Generator]) -> np.ndarray:
        """Returns [steps, envs, ...]. Each env has its own stream, so threads cannot change an action."""
        draws = [getattr(rng, self.distribution)(size=(steps, *self.shape)) for rng in rngs]
        return np.stack(draws, axis=1, dtype=np.float32)

    def draw(self, key: Array, *leading: int) -> Array:
        return getattr(jax.random, self.distribution)(key, (*leading, *self.shape))


class Player(NamedTuple):
    """Describes a script's agent, for evaluation, `load_policy` and export. Arrays have the batch first."""

    # Pure: (memory, obs, the last reward, noise) -> (memory, action). Noise of 0 gives the likeliest action.
    choose: Callable[[Tree, Obs, Array, Array], tuple[Tree, Array]]
    draw_noise: Callable[[Sequence[np.random.Generator]], Array]  # of one step, from a generator for each env
    deterministic: bool  # the noise is 0
    memory: Tree = None  # of one env, at the start of an episode
    reads_reward: bool = False

    def noise(self, rngs: Sequence[np.random.Generator]) -> Array:
        drawn = self.draw_noise(rngs)
        return np.zeros_like(drawn) if self.deterministic else drawn

    def blank_memory(self, count: int) -> Tree:
        return jax.tree.map(lambda x: x.repeat(count, axis=0), self.memory)


MakePlayer = Callable[
    [Any, Any, Tree, bool], Player
]  # a script's player(args, spaces, policy, deterministic)


class Kept(NamedTuple):
    """Holds what a saved policy carries from one step of an episode to the next."""

    frames: Obs | None  # if they are stacked
    memory: Tree


class SavedPolicy:
    """Maps a raw observation of the env, or a batch of them, to actions that the env accepts."""

    def __init__(self, spaces: Any, player: Player, seed: int) -> None:
        self.spaces = spaces
        self.player = player
        self.rng = np.random.default_rng(seed)
        self.reset()
        if isinstance(spaces, Spaces) and spaces.normalised:
            warn(
                "this policy normalises observations itself, in the place of its env's NormalizeObservation, "
                "and plays badly under that wrapper; take it off with env = utils.without_normalisers(env)."
            )

    def __call__(self, obs: Any, reward: Any = None, *, mask: Any = None) -> Any:
        """Acts. `reward` is what the last action earned, and `mask` is the env's unless `obs` has it."""
        batch = self.spaces.batch_size(obs)
        actions = self.spaces.env_actions(self.act(self.spaces.observe(obs, mask, batch), reward))
        return by_row(actions, 1)[0] if batch is None else actions

    def reset(self, envs: Any = None) -> None:
        """Starts an episode, in every env or in these rows of the batch."""
        if envs is None:
            self.first: Array = np.ones(0, bool)
            self.kept = Kept(None, None)
        elif len(self.first):
            self.first[envs] = True

    def blank(self, count: int) -> Kept:
        frames = self.spaces.blank_obs._replace(mask=None) if self.spaces.frames > 1 else None
        return Kept(jax.tree.map(lambda x: x.repeat(count, axis=0), frames), self.player.blank_memory(count))

    def act(self, obs: Obs, reward: Any) -> np.ndarray:
        count = len(jax.tree.leaves(obs)[0])
        if count != len(self.first):
            hint = "the policy remembers a batch of another size; call its reset() first."
            require(not jax.tree.leaves(self.kept), hint)
            self.first = np.ones(count, bool)
            self.kept = self.blank(count)
        hint = "this policy was trained on rewards too; call it with reward=, what its last action earned."
        require(reward is not None or not self.player.reads_reward or self.first.all(), hint)
        rewards = np.full(count, reward if reward is not None and self.player.reads_reward else 0, np.float32)
        self.kept, action = self.step(
            self.kept, self.first, obs, rewards, self.player.noise([self.rng] * count)
        )
        self.first = np.zeros(count, bool)
        return np.asarray(action)

    def step(
        self, kept: Kept, first: Array, obs: Obs, reward: Array, noise: Array, xp: Any = np
    ) -> tuple[Kept, Array]:
        """Takes a step, and is pure so that export can trace it. `first` marks the episodes that begin."""
        frames = None
        if kept.frames is not None:
            obs = where(first, obs, self.spaces.follow(kept.frames, obs, xp), xp)
            frames = obs._replace(mask=None)
        memory = where(first, self.player.memory, kept.memory, xp)
        memory, action = self.player.choose(memory, obs, reward, noise)
        return Kept(frames, memory), action


class SavedTeamPolicy(SavedPolicy):
    """Maps the agents' raw observations, a dict, a tuple or one array, to actions in the same form."""

    def __call__(self, obs: Any, info: Any = None, mask: Any = None, reward: Any = None) -> Any:  # type: ignore[override]
        """Acts. Pass the env's `info` too if that has the action masks, or else its `action_masks()`."""
        seen, batch = self.spaces.observe(obs, info, mask)
        return self.spaces.in_the_form_of(obs, self.act(seen, reward), batch)
