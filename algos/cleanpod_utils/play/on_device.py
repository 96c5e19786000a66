"""Plays whole episodes in JAX envs, for all seeds at once."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..arrays import Array, Tree
from ..envs.in_jax.base import JaxEnv, has_ended
from ..envs.spaces.single import Obs
from ..flags.declared import EVAL_ENVS, JaxArgs
from ..flags.tracing import traced
from .evaluation import Evaluation, of_seat, with_short_tags
from .policy import MakePlayer, Noise, Player
from .seeds import over_seeds, seeds_of
from .video import recording


class Game(NamedTuple):
    """Holds an evaluation episode so far."""

    key: Array
    env_state: Tree
    obs: Obs
    memory: Tree  # the player's, as a batch of one
    reward: Array  # of the last step
    returns: Array
    length: Array
    ended: Array
    info: dict[str, Array]  # the numbers in the latest


def start_game(env: JaxEnv, player: Player, seed: Array, episode: Array) -> Game:
    root = jax.random.fold_in(jax.random.PRNGKey(seed), 2**31)  # apart from all keys of training
    key, reset_key = jax.random.split(jax.random.fold_in(root, episode))
    obs, env_state = env.first_reset(reset_key)
    nothing = jnp.zeros(env.reward_shape)
    return Game(key, env_state, obs, player.memory, nothing, nothing, jnp.int32(0), jnp.bool(False), {})


@functools.partial(jax.jit, static_argnames=("env", "make_player"))
def step_game(args: JaxArgs, env: JaxEnv, make_player: MakePlayer, policy: Tree, game: Game) -> Game:
    player = make_player(args, env.spaces, policy, args.deterministic)
    key, step_key, noise_key = jax.random.split(game.key, 3)
    assert isinstance(player.draw_noise, Noise), "a Player in a JAX env needs a utils.Noise as its draw_noise"
    noise = player.draw_noise.draw(noise_key)
    seen = jax.tree.map(
        lambda x: x[None], (game.obs, game.reward, 0 * noise if player.deterministic else noise)
    )
    memory, action = player.choose(game.memory, *seen)
    env_state, step, info = env.step(step_key, game.env_state, action[0], (game.obs, game.env_state))
    returns = game.returns + step.reward
    return Game(
        key, env_state, step.obs, memory, step.reward, returns, game.length + 1, has_ended(step), info
    )


def in_seat(env: Any, side: Array | None) -> JaxEnv:
    return env if side is None else env.seated(side)


@functools.partial(jax.jit, static_argnames=("env", "make_player"))
def play_games(
    args: JaxArgs, env: JaxEnv, make_player: MakePlayer, policies: Tree, seeds: Array, side: Array | None
) -> tuple[dict[str, Array], Array]:
    """Returns the scores of each seed's episodes, [episodes, seeds], and whether each ended."""
    env = in_seat(env, side)

    def goes_on(game: Game) -> Array:
        return ~game.ended & (game.length < args.eval_max_steps)

    def play(policy: Tree, seed: Array, episode: Array) -> tuple[dict[str, Array], Array]:
        step = functools.partial(step_game, args, env, make_player, policy)
        game = start_game(env, make_player(args, env.spaces, policy, True), seed, episode)
        game = game._replace(info=optax.tree.zeros_like(jax.eval_shape(step, game).info))
        game = lax.while_loop(goes_on, step, game)
        return env.scores(game.returns, game.length, game.info), game.ended

    all_seeds = functools.partial(jax.vmap(play, in_axes=(0, 0, None)), policies, seeds)
    return lax.map(all_seeds, jnp.arange(args.eval_episodes), batch_size=args.eval_envs or EVAL_ENVS)


def evaluate_on_device(
    args: JaxArgs,
    env: JaxEnv,
    make_player: MakePlayer,
    policies: Tree,
    chosen: np.ndarray,
    folder: Path,
    step: int,
) -> Evaluation:
    """Evaluates all seeds, and scores those that `chosen` marks."""
    seeds = seeds_of(args)
    seats = env.seats or {None: None}
    env = env.for_evaluation
    played = []
    cut_off = 0
    for seat, side in seats.items():
        scores, ended = jax.device_get(play_games(traced(args), env, make_player, policies, seeds, side))
        played.append(with_short_tags(scores) if seat is None else of_seat(seat, with_short_tags(scores)))
        cut_off += int((~ended[:, chosen]).sum())
    if args.capture_video:
        seated = in_seat(env, side)
        policy = jax.tree.map(lambda x: x[chosen.argmax()], policies)
        game = start_game(seated, make_player(args, env.spaces, policy, True), seeds[chosen.argmax()], 0)
        with recording(folder, step) as add_frame:
            while not game.ended and game.length < args.eval_max_steps:
                add_frame(seated.render(game.env_state, game.obs))
                game = step_game(traced(args), seated, make_player, policy, game)
    tags = {tag: [x[tag] for x in played if tag in x] for scores in played for tag in scores}
    means: Any = {f"eval/{tag}": np.mean(x, (0, 1), np.float64) for tag, x in tags.items()}
    episodes = (
        {"seed": seeds[row], "return": 0, "length": 0} | {tag: x[episode, row] for tag, x in scores.items()}
        for row in np.flatnonzero(chosen)
        for scores in played
        for episode in range(args.eval_episodes)
    )
    return Evaluation(
        {"eval/return": math.nan, "eval/cut_off": cut_off} | over_seeds(args, means, chosen), episodes
    )
