"""Other libraries, and the machine's limits, on the work of `speed.py`. Each logs a `metrics.csv` as we do.

Imports are local and few, since a peer may live in a virtual environment of its own.
"""

import argparse
import json
import multiprocessing
import os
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


def pooled(env_id: str, count: int, games: list[float]) -> Any:
    """envpool behind Stable-Baselines3's interface. To save it time, the steps that reset stay in.

    The score of each whole Atari game is added to `games`.
    """
    import envpool
    import numpy as np
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

    atari, scores = env_id.endswith("-v5"), np.zeros(count)
    options = {"episodic_life": True, "reward_clip": True} if atari else {"num_threads": 1}
    pool: Any = envpool.make(env_id, "gymnasium", num_envs=count, **options)

    class Pooled(DummyVecEnv):
        def __init__(self) -> None:
            self.envs = [pool] * count
            VecEnv.__init__(self, count, pool.observation_space, pool.action_space)

        def reset(self) -> Any:
            return pool.reset()[0]

        def step_wait(self) -> Any:
            obs, reward, terminated, truncated, info = pool.step(self.actions)
            if atari:
                scores[:] += info["reward"]
                games.extend(scores[over := (info["terminated"] > 0) | truncated])
                scores[over] = 0
            return obs, reward, terminated | truncated, [{}] * count

    return Pooled()


def in_bfloat16(cnn: Any) -> None:
    """Puts a PyTorch CNN under autocast, with channels last, which is its fastest layout on a CPU."""
    import torch

    forward = cnn.to(memory_format=torch.channels_last).forward

    def autocast(images: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return forward(images.contiguous(memory_format=torch.channels_last)).float()

    cnn.forward = autocast


def sb3_ppo(args: Any, log: Log) -> None:
    """128 steps a rollout, 4 epochs of 4 minibatches, and the default networks, which are ours too."""
    import ale_py  # noqa: F401 (registers the games)
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import VecFrameStack

    steps = args.num_envs * 128
    same: dict[str, Any] = {"n_steps": 128, "batch_size": steps // 4, "n_epochs": 4, "ent_coef": 0.01}
    pixels, games = args.env_id.endswith("-v5"), list[float]()
    if args.envpool:
        envs = pooled(args.env_id, args.num_envs, games)
    elif pixels:  # ALE's name for what envpool calls so: frame skip 4, no sticky actions
        envs = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", args.num_envs, args.seed), 4)
    else:
        envs = make_vec_env(args.env_id, args.num_envs)
    if pixels:
        model = PPO("CnnPolicy", envs, 2.5e-4, clip_range=0.1, clip_range_vf=0.1, seed=args.seed, **same)
    else:
        model = PPO("MlpPolicy", envs, 1e-3, seed=args.seed, **same)
    model.set_logger(Logger(None, []))  # or each call of `learn` makes a folder
    if args.autocast:
        in_bfloat16(model.policy.features_extractor)
    while model.num_timesteps < args.total_timesteps:
        model.learn(steps, reset_num_timesteps=False)
        log.cycle(model.num_timesteps)
        if games:
            log.write(model.num_timesteps, "charts/episodic_return", sum(games) / len(games))
            games.clear()


def sb3_recurrent_ppo(args: Any, log: Log) -> None:
    """On CartPole without velocities, with our defaults: 64 x 64 tanh and an LSTM of 64, for each head."""
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp

    from tasks import blind_cartpole

    class Torso(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 64)
            self.layers = torch.nn.Sequential(*create_mlp(space.shape[0], 0, [64, 64], torch.nn.Tanh))

        def forward(self, obs: Any) -> Any:
            return self.layers(obs)

    network = {"features_extractor_class": Torso, "share_features_extractor": False}
    network |= {"net_arch": [], "lstm_hidden_size": 64}
    same: dict[str, Any] = {"n_steps": 128, "batch_size": 32 * args.num_envs, "n_epochs": 4, "ent_coef": 0.01}
    envs = make_vec_env(blind_cartpole, args.num_envs)
    model = RecurrentPPO("MlpLstmPolicy", envs, 1e-3, policy_kwargs=network, seed=args.seed, **same)
    model.set_logger(Logger(None, []))  # or each call of `learn` makes a folder
    while model.num_timesteps < args.total_timesteps:
        model.learn(128 * args.num_envs, reset_num_timesteps=False)
        log.cycle(model.num_timesteps)


def rejax_ppo(args: Any, log: Log) -> None:
    """With our network and sizes."""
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
    run_rejax(ppo, args, log)


def rejax_pqn(args: Any, log: Log) -> None:
    """Its network is always 64 x 64, with layer norm."""
    from rejax import PQN

    sizes = {"num_envs": args.num_envs, "num_steps": args.num_steps, "num_minibatches": args.num_minibatches}
    run_rejax(PQN.create(env=args.env_id, num_epochs=4, learning_rate=1e-3, **sizes), args, log)


def run_rejax(algorithm: Any, args: Any, log: Log) -> None:
    """rejax's own training step, in 20 compiled stretches without evaluation."""
    import jax

    cycle_steps = args.num_steps * args.num_envs
    init, cycles = algorithm.init_state, args.total_timesteps // (20 * cycle_steps)
    keys = jax.random.split(jax.random.PRNGKey(args.seed), args.num_seeds)

    def stretch(state: Any) -> Any:
        return jax.lax.fori_loop(0, cycles, lambda _, state: algorithm.train_iteration(state), state)

    state = jax.jit(jax.vmap(init))(keys) if args.num_seeds > 1 else jax.jit(init)(keys[0])
    compiled = jax.jit(jax.vmap(stretch) if args.num_seeds > 1 else stretch)
    for number in range(1, 21):
        state = jax.block_until_ready(compiled(state))
        log.cycle(number * cycles * cycle_steps)


JAXMARL: dict[str, Any] = {  # the settings in its config files of recurrent IPPO: for SMAX, and for MPE
    "num_envs": (128, 16),
    "num_steps": (128, 128),
    "update_epochs": (4, 4),
    "num_minibatches": (4, 2),
    "fc_dim_size": (128, 128),
    "gru_hidden_dim": (128, 128),
    "lr": (4e-3, 5e-4),
    "anneal_lr": (True, True),
    "gamma": (0.99, 0.99),
    "gae_lambda": (0.95, 0.95),
    "clip_eps": (0.05, 0.3),
    "scale_clip_eps": (False, False),
    "ent_coef": (0.01, 0.01),
    "vf_coef": (0.5, 1.0),
    "max_grad_norm": (0.25, 0.5),
    "map_name": ("2s3z", None),
    "env_name": (None, "MPE_simple_spread_v3"),
    "env_kwargs": ({"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}, {}),
}


def jaxmarl_ippo(args: Any, log: Log) -> None:
    """The baseline for --algo smax or mpe from a --clone of JaxMARL, unchanged. We take the place of W&B."""
    import runpy
    import sys
    from unittest import mock

    import jax

    config = {name.upper(): pair[args.algo == "mpe"] for name, pair in JAXMARL.items()}
    config["TOTAL_TIMESTEPS"] = args.total_timesteps
    steps = iter(range(0, 2**62, config["NUM_ENVS"] * config["NUM_STEPS"]))
    next(steps)

    def record(row: dict[str, Any]) -> None:
        log.cycle(step := next(steps))
        log.write(step, "charts/episodic_return", float(row["returns"]))
        log.write(step, "env/won", float(row.get("win_rate", 0)))

    for name in "hydra", "omegaconf", "wandb":
        sys.modules[name] = mock.MagicMock(log=record)
    baseline = runpy.run_path(str(next(args.clone.rglob(f"ippo_rnn_{args.algo}.py"))))
    jax.block_until_ready(jax.jit(baseline["make_train"](config))(jax.random.PRNGKey(args.seed)))


def run_sac(algorithm: Any, args: Any, log: Log) -> None:
    """The library's defaults: 256 x 256, batch 256, one update of critics and actor per step."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.logger import Logger

    model = algorithm("MlpPolicy", args.env_id, seed=args.seed)
    model.set_logger(Logger(None, []))  # or each call of `learn` makes a folder
    while model.num_timesteps < args.total_timesteps:
        model.learn(200, reset_num_timesteps=False)
        log.cycle(model.num_timesteps)
        if args.eval_every and model.num_timesteps % args.eval_every == 0:
            began, envs = time.monotonic(), make_vec_env(args.env_id, 5, args.seed + 1000)
            score: Any = evaluate_policy(model, envs, 5, deterministic=True)[0]
            log.began += time.monotonic() - began  # a peer's evaluation is off its clock
            log.write(model.num_timesteps, "eval/return", score)
            if score >= args.target_return:
                return


def sb3_sac(args: Any, log: Log) -> None:
    from stable_baselines3 import SAC

    run_sac(SAC, args, log)


def sbx_sac(args: Any, log: Log) -> None:
    from sbx import SAC

    run_sac(SAC, args, log)


def rl_zoo3(args: Any, log: Log) -> None:
    """What its `train.py` does, with its settings for this env. As ours, its episodes play at once."""
    from rl_zoo3.exp_manager import ExperimentManager
    from stable_baselines3.common.callbacks import ConvertCallback

    options = {"eval_freq": args.eval_every, "n_eval_episodes": 10, "n_eval_envs": 10, "seed": args.seed}
    options["log_interval"] = -1  # the default of `train.py`
    manager: Any = ExperimentManager(
        args, args.algo, args.env_id, str(args.run_dir), n_timesteps=args.total_timesteps, **options
    )
    model, _ = manager.setup_experiment()
    evaluation = manager.callbacks[-1]

    def after_evaluation(*_: Any) -> bool:
        log.cycle(model.num_timesteps)
        log.write(model.num_timesteps, "eval/return", evaluation.last_mean_reward)
        return True

    evaluation.callback = ConvertCallback(after_evaluation)
    manager.learn(model)


def rltools(args: Any, log: Log, name: str, stride: int, **options: Any) -> None:
    """On Gymnasium's env, with 64 x 64 ReLU networks. Each call of its `step` makes `stride` env steps."""
    import gymnasium as gym
    import numpy as np
    import rltools

    def make_env() -> Any:  # RLtools takes no other bounds
        return gym.wrappers.RescaleAction(gym.make(args.env_id), np.float32(-1), np.float32(1))

    interface = f"{args.peer}_{args.num_envs}"  # each has its own compiled module
    module = getattr(rltools, name)(make_env, enable_evaluation=False, interface_name=interface, **options)
    state = module.State(args.seed)
    for step in range(stride, args.total_timesteps + 1, stride):
        state.step()
        if step % 256 == 0:
            log.cycle(step)


def rltools_ppo(args: Any, log: Log) -> None:
    steps = args.num_envs * args.num_steps
    sizes = {"N_ENVIRONMENTS": args.num_envs, "ON_POLICY_RUNNER_STEPS_PER_ENV": args.num_steps}
    sizes |= {"N_EPOCHS": args.update_epochs, "BATCH_SIZE": steps // args.num_minibatches}
    rltools(args, log, "PPO", steps, TOTAL_STEP_LIMIT=args.total_timesteps, **sizes)


def rltools_sac(args: Any, log: Log) -> None:
    """Its defaults: one env, and an update of critics and actor on 100 samples at each step."""
    rltools(args, log, "SAC", 1, STEP_LIMIT=args.total_timesteps)


def matmul(args: Any, log: Log) -> None:
    """The machine's limit for a learner: large float32 products in JAX. A step is one GFLOP."""
    import jax

    size, done = 4000, 0
    x, product = jax.numpy.ones((size, size)), jax.jit(lambda x: x @ x)
    while done < args.total_timesteps:
        product(x).block_until_ready()
        log.cycle(done := done + 2 * size**3 // 10**9)


def limit(args: Any, log: Log) -> None:
    """The work that no learner can avoid: `--flops` a step as one large product, and any envs at random."""
    import jax
    import numpy as np

    from cleanpod_utils.machine import cpu

    cpu.tune()
    size, steps = 2000, args.total_timesteps // 8
    x, product = jax.numpy.ones((round(args.flops * steps / (2 * size**2)), size)), jax.jit(jax.numpy.dot)
    kernel, actions = jax.numpy.ones((size, size)), []
    if args.env_id:
        import envpool

        threads = {"num_threads": 1} if args.env_id == "CartPole-v1" else {}  # as ours has
        envs = envpool.make(args.env_id, "gymnasium", num_envs=args.num_envs, **threads)
        dtype = envs.spec.action_array_spec["action"].dtype
        for _ in range(steps // args.num_envs):
            actions.append(np.array([envs.action_space.sample() for _ in range(args.num_envs)], dtype))
        ids = np.arange(args.num_envs, dtype=np.int32)
        envs.reset()
    for cycle in range(1, 9):
        for action in actions:  # beneath envpool's Python layer, which takes longer than a small env does
            envs._send([ids, ids, action])
            envs._recv()
        product(x, kernel).block_until_ready()
        log.cycle(cycle * steps)


def random_vector_env(args: Any, log: Log) -> None:
    """The envs of a function in `tasks.py`, alone, under random actions."""
    import tasks

    envs = getattr(tasks, args.env_id.removeprefix("tasks:"))(args.num_envs)
    envs.reset()
    for step in range(1, args.total_timesteps // args.num_envs):
        envs.step(envs.action_space.sample())
        if step % 10 == 0:
            log.cycle(step * args.num_envs)


def random_gymnax(args: Any, log: Log) -> None:
    import gymnax
    import jax

    env, params = gymnax.make(args.env_id)

    @jax.jit
    @jax.vmap
    def play(key: Any) -> Any:
        def step(state: Any, key: Any) -> Any:
            obs, state, *_ = env.step(key, state, env.action_space(params).sample(key), params)
            return state, obs.sum()

        return jax.lax.scan(step, env.reset(key, params)[1], jax.random.split(key, 200))[1].sum()

    for step in range(0, args.total_timesteps, 200 * args.num_envs):
        play(jax.random.split(jax.random.PRNGKey(step % 2**31), args.num_envs)).block_until_ready()
        log.cycle(step + 200 * args.num_envs)


def random_jax_team(args: Any, log: Log) -> None:
    import jax
    from cleanpod import anakin_ippo, utils

    _, env = utils.find_jax_team(anakin_ippo.Args(args.env_id, zero_sum=False), None, False)

    def step(envs: Any, drawn: Any) -> Any:
        keys, _ = drawn
        action = env.spaces.actions_from_noise(envs.obs, jax.random.uniform(keys[0], envs.obs.mask.shape))
        return env.advance(drawn, envs, action)[0], None

    play = jax.jit(lambda envs, key: jax.lax.scan(step, envs, env.draw(key, 50, args.num_envs))[0])
    envs = jax.jit(env.start, static_argnums=1)(jax.random.PRNGKey(0), args.num_envs)
    for done in range(0, args.total_timesteps, 50 * args.num_envs):
        envs = jax.block_until_ready(play(envs, jax.random.PRNGKey(done % 2**31)))
        log.cycle(done + 50 * args.num_envs)


def play_at_random(env_id: str, count: int, steps: int, progress: Any) -> None:
    import gymnasium as gym
    import numpy as np

    package = "rware" if env_id.startswith("rware") else "lbforaging"
    envs: Any = [gym.make(f"{package}:{env_id}", disable_env_checker=True) for _ in range(count)]
    sizes = [space.n for space in envs[0].action_space]
    for env in envs:
        env.reset()
    rng = np.random.default_rng()
    for _ in range(steps):
        for env, action in zip(envs, rng.integers(sizes, size=(count, len(sizes))).tolist()):
            if any(env.step(action)[2:4]):
                env.reset()
        with progress.get_lock():
            progress.value += count


def random_teams(args: Any, log: Log) -> None:
    """The limit for multi-agent training: bare envs under random actions, in one process on each core."""
    cores, progress = os.cpu_count() or 1, multiprocessing.Value("q", 0)
    share = args.env_id, max(1, args.num_envs // cores), args.total_timesteps // args.num_envs, progress
    workers = [multiprocessing.Process(target=play_at_random, args=share) for _ in range(cores)]
    for worker in workers:
        worker.start()
    while all(worker.is_alive() for worker in workers):
        if progress.value:
            log.cycle(progress.value)
        time.sleep(0.1)


LIBRARIES = sb3_ppo, sb3_recurrent_ppo, sb3_sac, sbx_sac, rl_zoo3, rltools_ppo, rltools_sac
IN_JAX = rejax_ppo, rejax_pqn, jaxmarl_ippo
LIMITS = matmul, limit, random_vector_env, random_gymnax, random_jax_team, random_teams
PEERS = {peer.__name__: peer for peer in (*LIBRARIES, *IN_JAX, *LIMITS)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--algo")
    parser.add_argument("--clone", type=Path)
    parser.add_argument("--env-id")
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.add_argument("--total-timesteps", type=int, required=True)
    parser.add_argument("--num-envs", type=int, default=1)
    parser.add_argument("--envpool", action="store_true")
    parser.add_argument("--autocast", action="store_true")
    parser.add_argument("--flops", type=float, default=0)
    parser.add_argument("--num-steps", type=int, default=128)
    parser.add_argument("--update-epochs", type=int, default=4)
    parser.add_argument("--num-minibatches", type=int, default=4)
    parser.add_argument("--num-seeds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--eval-every", type=int, default=0)
    parser.add_argument("--target-return", type=float, default=float("inf"))
    flags = parser.parse_args()
    log = Log(flags.run_dir)
    settings = {"env_id": flags.env_id, "exp_name": flags.peer, "seed": flags.seed}
    (flags.run_dir / "args.json").write_text(json.dumps(settings))
    PEERS[flags.peer](flags, log)
