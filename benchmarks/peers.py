"""Other libraries on the work of `speed.py`, each logging a `metrics.csv` as our scripts do.

Imports are local and few, since a peer may live in a virtual environment of its own.
"""

import argparse
import time
from pathlib import Path
from typing import Any


class Log:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self.path, self.began = folder / "metrics.csv", time.monotonic()
        self.path.write_text("step,seconds,tag,value\n")

    def write(self, step: int, tag: str, value: float) -> None:
        with self.path.open("a") as file:
            print(step, f"{time.monotonic() - self.began:.4f}", tag, value, sep=",", file=file)

    def cycle(self, step: int) -> None:
        self.write(step, "charts/SPS", step / (time.monotonic() - self.began))


def sb3_ppo(args: Any, log: Log) -> None:
    """128 steps a rollout, 4 epochs of 4 minibatches, and the default networks, which are ours too."""
    import ale_py  # noqa: F401 (registers the games)
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    steps = args.num_envs * 128
    same: dict[str, Any] = {"n_steps": 128, "batch_size": steps // 4, "n_epochs": 4, "ent_coef": 0.01}
    if args.env_id == "Breakout-v5":  # ALE's name for what envpool calls so: frame skip 4, no sticky actions
        envs = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", args.num_envs, args.seed), 4)
        model = PPO("CnnPolicy", envs, 2.5e-4, clip_range=0.1, clip_range_vf=0.1, seed=args.seed, **same)
    else:
        model = PPO("MlpPolicy", make_vec_env(args.env_id, args.num_envs), 1e-3, seed=args.seed, **same)
    while model.num_timesteps < args.total_timesteps:
        model.learn(steps, reset_num_timesteps=False)
        log.cycle(model.num_timesteps)


def rejax_ppo(args: Any, log: Log) -> None:
    """rejax's own training step with our network and sizes, in 20 compiled stretches without evaluation."""
    import jax
    from rejax import PPO

    ppo = PPO.create(
        env=args.env_id,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=args.num_envs,
        num_steps=128,
        num_epochs=4,
        num_minibatches=args.num_minibatches,
        learning_rate=1e-3,
        max_grad_norm=0.5,
    )
    init, cycles = ppo.init_state, args.total_timesteps // (20 * 128 * args.num_envs)
    keys = jax.random.split(jax.random.PRNGKey(args.seed), args.num_seeds)

    def stretch(state: Any) -> Any:
        return jax.lax.fori_loop(0, cycles, lambda _, state: ppo.train_iteration(state), state)

    state = jax.jit(jax.vmap(init))(keys) if args.num_seeds > 1 else jax.jit(init)(keys[0])
    compiled = jax.jit(jax.vmap(stretch) if args.num_seeds > 1 else stretch)
    for number in range(1, 21):
        state = jax.block_until_ready(compiled(state))
        log.cycle(number * cycles * 128 * args.num_envs)


PEERS = {"sb3_ppo": sb3_ppo, "rejax_ppo": rejax_ppo}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--env-id", required=True)
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.add_argument("--total-timesteps", type=int, required=True)
    parser.add_argument("--num-envs", type=int, default=1)
    parser.add_argument("--num-minibatches", type=int, default=4)
    parser.add_argument("--num-seeds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    PEERS[flags.peer](flags, Log(flags.run_dir))
