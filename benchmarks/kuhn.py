"""How much an exact best response wins against a policy for Kuhn poker.

python benchmarks/kuhn.py runs/self-play/pgx_kuhn_poker__anakin_ippo__1
"""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pgx
import tyro
from cleanpod import anakin_ippo

BET, PASS = 0, 1  # Pgx's actions in Kuhn poker; to call is to bet, and to fold is to pass


def best_responses(chance_to_bet: Callable[[int, Any], float]) -> list[float]:
    """What each seat wins by its best pure strategy. `chance_to_bet` takes a seat and its obs."""
    game = pgx.make("kuhn_poker")
    step = jax.jit(game.step)
    dealt = jax.device_get(jax.vmap(game.init)(jax.random.split(jax.random.PRNGKey(0), 200)))
    states = (
        jax.tree.map(lambda x, row=row: x[row], dealt) for row in np.flatnonzero(dealt.current_player == 0)
    )
    deals = {tuple(state._cards): state for state in states}.values()
    assert len(deals) == 6

    def tree(state: Any, history: tuple[int, ...]) -> Any:
        """The rewards, or who moves, what that one knows, its chance to bet, and what follows each action."""
        if state.terminated:
            return np.asarray(state.rewards)
        seat = int(state.current_player)
        children = [tree(step(state, action), (*history, action)) for action in (BET, PASS)]
        return (
            seat,
            (int(state._cards[seat]), len(history) > 1 or history == (BET,)),
            chance_to_bet(seat, state.observation),
            children,
        )

    def value(node: Any, own: int, strategy: dict[Any, int]) -> float:
        if isinstance(node, np.ndarray):
            return float(node[own])
        seat, known, chance, children = node
        chance = strategy[known] if seat == own else chance
        return chance * value(children[0], own, strategy) + (1 - chance) * value(children[1], own, strategy)

    trees = [tree(state, ()) for state in deals]
    situations = list(itertools.product(range(3), (False, True)))  # the card, and whether it faces a bet
    strategies = [dict(zip(situations, bets)) for bets in itertools.product((0, 1), repeat=6)]
    return [max(float(np.mean([value(x, seat, s) for x in trees])) for s in strategies) for seat in (0, 1)]


def exploitability(run: Path, samples: int = 4000) -> float:
    """The mean of the best responses, which is 0 at an equilibrium. The policy's chances are from samples."""
    policy = anakin_ippo.load_policy(run)

    @functools.cache
    def chance(seat: int, obs: tuple[float, ...]) -> float:
        player = f"player_{seat}"
        both_legal = {player: np.ones((samples, 2), bool)}
        actions = policy({player: np.tile(obs, (samples, 1))}, mask=both_legal)[player]
        return float(np.mean(actions == BET))

    return float(np.mean(best_responses(lambda seat, obs: chance(seat, tuple(obs.tolist())))))


def main(run: Path, /) -> None:
    """Prints the exploitability of a run on pgx/kuhn_poker."""
    print(exploitability(run))


if __name__ == "__main__":
    tyro.cli(main)
