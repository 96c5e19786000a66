"""Plays and scores whole episodes in host envs."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, where
from ..envs.host.base import Envs, Episode, HostEnv, seed_for
from ..errors import no_exit_by_the_env
from ..flags.declared import EVAL_ENVS, BaseArgs
from . import video
from .policy import Player


class Evaluation(NamedTuple):
    scores: dict[str, float]  # by their tags in the log
    episodes: Iterable[Episode]  # of each one: "return", "length" and the numbers in its last `info`


def means_of(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns each tag's mean over the episodes that have it."""
    columns: dict[str, list[float]] = {}
    for episode in episodes:
        for tag, value in episode.items():
            columns.setdefault(tag, []).append(value)
    return {tag: sum(values) / len(values) for tag, values in columns.items()}


def with_short_tags(episode: dict[str, Array]) -> dict[str, Array]:
    """Renames charts/episodic_return to return, and agent/a/episodic_return to agent/a/return."""
    return {re.sub(r"^(?:charts/|(agent/.*/))episodic_", r"\1", tag): x for tag, x in episode.items()}


def play(envs: Envs, player: Player, rngs: list[np.random.Generator], goes_on: Callable[[int], bool]) -> None:
    """Plays until each env's episode has ended. `goes_on` is asked before each step, with its number."""
    memory = player.blank_memory(len(rngs))
    reward = np.zeros(len(rngs), np.float32)
    steps = 0
    while envs.episodes.playing.any() and goes_on(steps):
        memory, action = player.choose(memory, envs.obs, reward, player.noise(rngs))
        step = envs.step(np.asarray(action))
        if player.reads_reward:
            reward = step.reward
        memory = where(step.terminated, player.memory, memory)  # at a lost life, as in training
        steps += 1


def of_seat(name: str, scores: dict[str, Array]) -> dict[str, Array]:
    """Returns the scores of episodes in which only this agent counts."""
    own = f"agent/{name}/return"
    return {tag: x for tag, x in scores.items() if not tag.startswith("agent/")} | dict.fromkeys(
        ("return", own), scores[own]
    )


def evaluate(
    args: BaseArgs,
    env: HostEnv,
    player: Player,
    folder: Path,
    step: int,
    stopped: Callable[[], bool] = lambda: False,
) -> Evaluation:
    """Plays a fixed list of episodes. Taking the first ones to end would favour short ones."""
    episodes: list[Episode] = []
    cut_off = 0

    def goes_on(steps: int) -> bool:
        if add_frame and envs.episodes.playing[0] and steps < args.eval_max_steps:
            add_frame(envs.render())
        return steps < args.eval_max_steps and not stopped()

    size = args.eval_envs or (1 if env.is_reusable else EVAL_ENVS)
    rounds = [range(args.eval_episodes)[first : first + size] for first in range(0, args.eval_episodes, size)]
    seeds = [[seed_for(args.seed, "eval", i) for i in numbers] for numbers in rounds]
    seats: Any = env.seats or {None: env.wrapper}
    for seat, wrapper in seats.items():
        batches = dataclasses.replace(env, wrapper=wrapper).for_evaluation(seeds, args.capture_video)
        with no_exit_by_the_env(), closing(batches):
            for numbers, envs in zip(rounds, batches):
                rngs = [np.random.default_rng(seed_for(args.seed, "eval act", i)) for i in numbers]
                records_video = args.capture_video and not episodes
                with video.recording(folder, step, envs.fps) if records_video else nullcontext() as add_frame:
                    play(envs, player, rngs, goes_on)
                for row in np.flatnonzero(envs.episodes.playing):
                    envs.episodes.end(row, {})  # it counts with what it has earned
                    cut_off += 1
                played = map(with_short_tags, envs.episodes.take())
                episodes += played if seat is None else (of_seat(seat, episode) for episode in played)
                if stopped():
                    break
    scores = {f"eval/{tag}": mean for tag, mean in means_of(episodes).items()}
    return Evaluation(scores | {"eval/cut_off": cut_off}, episodes)
