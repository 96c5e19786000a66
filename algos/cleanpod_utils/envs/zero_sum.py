"""Finds out whether a team's agents only compete."""

import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np

from ..flags.declared import AUTO, OpponentArgs
from .spaces.team import TeamSpaces

EPISODES = 32  # of random play
STEPS = 1000  # at most, in each env


def is_zero_sum(returns: np.ndarray) -> bool:
    """Returns whether returns [episodes, agents] always sum to 0, or to a constant while the shares vary."""
    total = returns.sum(1)
    sums_to_0 = abs(total).max() < 1e-4 * abs(returns).max()
    return bool(sums_to_0 or len(returns) > 4 and np.ptp(total) < 1e-4 * np.ptp(returns, axis=0).max())


def side_of(agent: str, agents: Sequence[str]) -> str:
    """Returns an agent's side in a game of MPE that has two, and else its own name."""
    adversaries = [name for name in agents if re.fullmatch(r"((lead)?adversary|eve)_\d+", name)]
    if not adversaries:
        return agent
    return "adversaries" if agent in adversaries else "others"


def with_zero_sum[Args: OpponentArgs](
    args: Args, spaces: TeamSpaces, random_play: Callable[[], np.ndarray | None]
) -> Args:
    """Returns `args` with --zero-sum and --eval-opponent-policy filled in.

    `random_play` gives the returns of some episodes, or None for a game that is taken to be zero-sum.
    """
    zero_sum = args.zero_sum
    if zero_sum is AUTO:
        zero_sum = False
        if not (spaces.cooperative or spaces.is_solo):
            returns = random_play()
            zero_sum = returns is None or is_zero_sum(returns)
        if zero_sum:
            print("this seems to be a zero-sum game, so the run has --zero-sum; --no-zero-sum turns it off")
    names = [str(agent) for agent in spaces.agents]
    has_sides = {side_of(name, names) for name in names} == {"adversaries", "others"}
    rival = args.eval_opponent_policy or (
        "random" if (zero_sum or has_sides) and not args.opponents else "self"
    )
    return dataclasses.replace(args, zero_sum=zero_sum, eval_opponent_policy=rival)
