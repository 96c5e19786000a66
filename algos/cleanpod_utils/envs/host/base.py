"""Defines what all envs on the host have in common, whichever library runs them."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ...arrays import where
from ...errors import require
from ...machine.rngs import GLOBAL_RNG_LOCK, isolated_global_rngs
from .. import ids
from ..spaces.single import Obs, Step

Episode = dict[str, float]  # by their tags in the log: return, length and the numbers in the last `info`


def seed_for(seed: int, purpose: str, index: int, start: int = 0) -> int:
    """Returns a hashed seed. With seed + index, different runs, envs or resumes would share a stream."""
    return int(np.random.SeedSequence([seed, index, start, *purpose.encode()]).generate_state(1)[0] >> 1)


def as_number(reward: Any) -> float:
    require(
        np.size(reward) == 1,
        f"the env gave the reward {reward}; make it one number, with a wrapper that weighs its parts.",
    )
    return float(np.asarray(reward).item())


def numbers_in(info: Mapping[Any, Any], path: str = "env", leave_out: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the numbers in an `info` by log tag: {"costs": {"holding": 1}} gives env/costs/holding."""
    numbers: dict[str, Any] = {}
    for key, x in info.items():
        if key in leave_out:
            continue
        if isinstance(x, Mapping):
            numbers |= numbers_in(x, f"{path}/{key}")
        elif isinstance(x, int | float) or getattr(x, "shape", None) == () and x.dtype.kind in "biuf":
            numbers[f"{path}/{key}"] = x
    return numbers


class Episodes:
    """Adds up the scores of a batch of envs, over whole games and from the env's own rewards."""

    def __init__(self, count: int, once: bool = False) -> None:
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, int)
        self.by_agent: dict[Any, np.ndarray] = {}  # of a team, whose envs add to these returns
        self.ended: list[Episode] = []
        self.once = once  # each env plays only one episode
        self.playing = np.ones(count, bool)  # the others need not be stepped

    def add(self, rewards: Any) -> None:
        self.returns += rewards
        self.lengths += 1

    def end(self, env: Any, info: dict[str, Any]) -> None:
        if self.playing[env]:
            episode = {"charts/episodic_return": self.returns[env].item()}
            episode["charts/episodic_length"] = self.lengths[env].item()
            episode |= {f"agent/{name}/episodic_return": x[env].item() for name, x in self.by_agent.items()}
            numbers = numbers_in(info, leave_out=("episode", "final_obs", "final_info"))  # of wrappers
            self.ended.append(episode | {tag: float(x) for tag, x in numbers.items()})
        for totals in (self.returns, self.lengths, *self.by_agent.values()):
            totals[env] = 0
        self.playing[env] &= not self.once

    def take(self) -> list[Episode]:
        """Returns the episodes that have ended since the last call."""
        ended = self.ended
        self.ended = []
        return ended


class Envs(Protocol):
    """Steps a batch of envs. An env whose episode ends starts the next within the same step."""

    obs: Obs  # to act on
    episodes: Episodes
    fps: float

    def step(self, actions: np.ndarray) -> Step:
        """Takes a network's actions, [B, K]. The arrays that it returns are never written again."""

    def render(self) -> np.ndarray:
        """Returns an RGB picture of the first env."""


# Makes envs from an id, its options, the spaces, the seeds, their `Episodes`, and a stack to close them.
Adapter = Callable[[str, dict[str, Any], Any, Sequence[int], Episodes, contextlib.ExitStack], Envs]


class StackedEnvs:
    """Gives each observation the frames before it in its episode."""

    def __init__(self, envs: Envs, spaces: Any) -> None:
        self.envs = envs
        self.spaces = spaces
        self.obs = envs.obs
        self.episodes = envs.episodes
        self.fps = envs.fps

    def step(self, actions: np.ndarray) -> Step:
        step = self.envs.step(actions)
        final_obs = self.spaces.follow(self.obs, step.final_obs)
        ended = (step.terminated | step.truncated).reshape(len(actions), -1).all(axis=1)  # for all of a team
        self.obs = where(ended, step.obs, final_obs)
        return step._replace(obs=self.obs, final_obs=final_obs)

    def render(self) -> np.ndarray:
        return self.envs.render()


def unwrapped(envs: Envs, seeds: Sequence[int]) -> Envs:
    return envs


@dataclasses.dataclass(frozen=True)
class HostEnv:
    """Describes an env that has been found and checked, and opens batches of it."""

    adapter: Adapter
    env_id: str
    kwargs: dict[str, Any]
    eval_kwargs: dict[str, Any]  # those that differ in evaluation
    spaces: Any  # `Spaces`, or of a team `TeamSpaces`
    normalisers: tuple[str, ...] = ()  # flags that must do the work of wrappers that were taken off
    in_python: bool = True  # so it may draw from the global generators
    worker: Callable[[HostEnv, Sequence[int], contextlib.ExitStack], Envs] | None = None
    wrapper: Callable[[Envs, Sequence[int]], Envs] = (
        unwrapped  # around a batch and its seeds; never in a worker
    )
    # By agent, a wrapper in which opponents play all the others in evaluation. If empty, all play together.
    seats: Mapping[str, Callable[[Envs, Sequence[int]], Envs]] = dataclasses.field(default_factory=dict)
    time_limit: int | None = None  # in steps, if a team's env tells it
    is_reusable: bool = False  # whether evaluation can `reset` the same envs each round, not make new ones

    def stacked(self, envs: Envs) -> Envs:
        return StackedEnvs(envs, self.spaces) if self.spaces.frames > 1 else envs

    def open(self, seeds: Sequence[int], stack: contextlib.ExitStack) -> Envs:
        return self.stacked(
            self.adapter(self.env_id, self.kwargs, self.spaces, seeds, Episodes(len(seeds)), stack)
        )

    @contextlib.contextmanager
    def for_training(self, seeds: Sequence[int]) -> Iterator[Envs]:
        """Opens one env for each seed."""
        with contextlib.ExitStack() as stack:
            if self.worker:
                envs = self.worker(
                    dataclasses.replace(self, worker=None, wrapper=unwrapped, seats={}), seeds, stack
                )
            else:
                with GLOBAL_RNG_LOCK if self.in_python else contextlib.nullcontext():
                    envs = self.open(seeds, stack)
            yield self.wrapper(envs, seeds)

    def for_evaluation(self, rounds: Sequence[Sequence[int]], render: bool = False) -> Generator[Envs]:
        """Yields envs for each round of seeds, in which each plays one episode.

        Python envs are reset between rounds, not remade: one may move on through a data set at each reset.
        """
        kwargs = self.kwargs | self.eval_kwargs | (ids.rendering_options(self.env_id) if render else {})
        isolated = isolated_global_rngs(rounds[0][0]) if self.in_python else contextlib.nullcontext()
        with isolated, contextlib.ExitStack() as stack:
            envs: Any = None
            for seeds in rounds:
                episodes = Episodes(len(seeds), once=True)
                if envs and self.is_reusable and len(seeds) == len(rounds[0]):
                    envs.reset(seeds, episodes)
                else:
                    stack.close()
                    envs = self.adapter(self.env_id, kwargs, self.spaces, seeds, episodes, stack)
                yield self.wrapper(self.stacked(envs), seeds)

    @contextlib.contextmanager
    def for_a_try(self) -> Iterator[Envs]:
        """Opens one throwaway env for start-up checks, and restores the global RNGs afterwards."""
        with isolated_global_rngs(0), contextlib.ExitStack() as stack:
            yield self.open([0], stack)
