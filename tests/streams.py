"""Made-up experience for the tests of replay: every frame, and every action, has its own number."""

import itertools
from collections import deque
from types import SimpleNamespace

import numpy as np
from gymnasium.spaces import Box, Discrete

import cleanpod_utils as utils
from harness import spaces_of

IMAGES = {"stacked": (4, 1), "colour": (3, 3), "stacked colour": (6, 3)}  # planes in all, and new ones a step


def episodes(image, rng, numbers):
    """One env's steps, without end. Episodes last about 5 steps."""
    depth, new = IMAGES.get(image, (1, 1))

    def observe():
        if not image:
            return np.float32(planes)
        return np.tile(np.uint8([divmod(n, 256) for n in planes])[:, None], (1, 16, 8))

    while True:
        planes = deque(list(itertools.islice(numbers, new)) * (depth // new), depth)
        for t in itertools.count():
            step = {"obs": observe(), "first": t == 0, "reward": np.float32(rng.integers(9))}
            planes.extend(itertools.islice(numbers, new))
            terminated, truncated = rng.random(2) < 0.1
            yield step | {"next_obs": observe(), "terminated": terminated, "truncated": truncated}
            if terminated or truncated:
                break


def play(image, seed, envs, cycles, steps):
    """A stand-in for the env, a dict of [T, B] arrays per cycle, and the same steps as a list per env."""
    rng, numbers = np.random.default_rng(seed), itertools.count(1)
    history = [list(itertools.islice(episodes(image, rng, numbers), cycles * steps)) for _ in range(envs)]
    for t, env in np.ndindex(cycles * steps, envs):
        history[env][t]["action"] = t * envs + env
    columns = {name: np.array([[s[name] for s in row] for row in zip(*history)]) for name in history[0][0]}
    rollouts = [{name: x[c * steps : (c + 1) * steps] for name, x in columns.items()} for c in range(cycles)]
    shape = history[0][0]["obs"].shape
    spaces = spaces_of(Box(0, 255, shape, np.uint8 if image else np.float32), Discrete(2))
    for rollout in rollouts:
        for name in ("obs", "next_obs"):
            rollout[name] = utils.Obs(image=rollout[name]) if image else utils.Obs(rollout[name])
    return SimpleNamespace(spaces=spaces), rollouts, history
