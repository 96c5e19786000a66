"""Steps envpool's envs."""

import contextlib
import subprocess
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from ...arrays import with_rows
from ...errors import UsageError, require
from ...files import to_json
from .. import ids
from ..spaces.single import RawSpaces, Spaces, Step
from .base import Episodes

# In a process of its own, since envpool crashes on some options, and exits where it finds no OpenGL.
TRY_POOL = """import envpool, json, sys
pool = envpool.make(sys.argv[1], "gymnasium", **json.loads(sys.argv[2]))
pool.reset()
pool.render() if "render_mode" in sys.argv[2] else None"""


def make_pool(env_id: str, kwargs: dict[str, Any], seeds: Sequence[int]) -> Any:
    warnings.filterwarnings("ignore", ".*precision lowered by casting")  # about envpool's own spaces
    if ids.family(env_id) == "classic_control":  # a second thread wakes too slowly for these
        kwargs = {"num_threads": 1} | kwargs
    if ids.family(env_id) == "vizdoom" and len(seeds) > 1:
        # Its games are forked from several threads. Before a fork OpenBLAS ends its own threads, and hangs
        # if two forks have it do that at once. So one game starts alone first.
        make_pool(env_id, kwargs, seeds[:1])
    return ids.import_envpool().make(env_id, "gymnasium", num_envs=len(seeds), seed=list(seeds), **kwargs)


def raw_spaces_of(
    env_id: str, kwargs: dict[str, Any], stack: contextlib.ExitStack, strip_normalisers: bool
) -> RawSpaces:
    with ids.making(env_id):
        pool = make_pool(env_id, kwargs, [0])
    return RawSpaces(pool.observation_space, pool.action_space)


class PoolEnvs:
    fps = 30.0

    def __init__(
        self,
        env_id: str,
        kwargs: dict[str, Any],
        spaces: Spaces,
        seeds: Sequence[int],
        episodes: Episodes,
        stack: contextlib.ExitStack,
    ) -> None:
        self.pool = make_pool(env_id, kwargs, seeds)
        stack.callback(delattr, self, "pool")  # its threads end with its last reference
        self.spaces = spaces
        self.episodes = episodes
        self.ids = np.arange(len(seeds), dtype=np.int32)
        self.is_atari = ids.family(env_id) == "atari"
        self.keys = self.pool._state_keys
        self.action_dtype = self.pool.spec.action_array_spec["action"].dtype
        self.obs = spaces.observe(self.pool.reset()[0], batch=len(seeds))

    def exchange(self, actions: np.ndarray, envs: np.ndarray) -> tuple[Any, dict[str, np.ndarray]]:
        """Does `pool.step` without its Python layer, which takes longer than a small env does."""
        self.pool._send([envs, envs, np.ascontiguousarray(actions, self.action_dtype)])
        arrays = self.pool._recv()
        named = dict(zip(self.keys, arrays))
        return named["obs"] if "obs" in named else self.pool._to(arrays, False, True)[0], named

    def step(self, actions: np.ndarray) -> Step:
        actions = self.spaces.env_actions(actions)
        if self.episodes.once and not self.episodes.playing.all():
            raw, named = self.exchange_some(actions, self.ids[self.episodes.playing])
        else:
            raw, named = self.exchange(actions, self.ids)
        self.episodes.add(named["info:reward" if self.is_atari else "reward"])
        truncated = named["trunc"]
        terminated = named["done"] & ~truncated
        (ended,) = named["done"].nonzero()
        self.obs = final_obs = self.spaces.observe(
            raw, batch=len(self.ids), over=terminated if len(ended) else None
        )
        if len(ended):  # an ended env's next step is its reset; `reset` would restart a game at a lost life
            firsts, _ = self.exchange(actions[ended], self.ids[ended])
            self.obs = with_rows(final_obs, ended, self.spaces.observe(firsts, batch=len(ended)))
            for env in np.flatnonzero(named["info:terminated"] | truncated) if self.is_atari else ended:
                self.episodes.end(env, {})
        return Step(self.obs, final_obs, named["reward"], terminated, truncated)

    def exchange_some(self, actions: np.ndarray, envs: np.ndarray) -> Any:
        """Steps only `envs`, but returns a full batch: the other rows are filler, with `done` False."""
        rows = np.minimum(np.searchsorted(envs, self.ids), len(envs) - 1)
        raw, named = jax.tree.map(lambda x: x[rows], self.exchange(actions[envs], envs))
        named["done"] &= self.episodes.playing
        return raw, named

    def render(self) -> np.ndarray:
        return self.pool.render(0)[0]


def require_options(env_id: str, given: dict[str, Any]) -> None:
    options = ids.import_envpool().make_spec(env_id).config._asdict()
    require(options["max_num_players"] == 1, f"{env_id} has several players; choose another env.")
    if ids.family(env_id) == "mujoco":
        options |= {"from_pixels": False, "render_width": 84, "render_height": 84, "render_camera_id": -1}
    allowed = sorted(set(options) - {"num_envs", "batch_size", "seed", "env_seed", "max_num_players"})
    other = " For Gymnasium's options, add --env-backend gymnasium." if env_id in gym.registry else ""
    for key, value in given.items():
        require(key in allowed, f"--env-kwargs: {key!r} is none of {', '.join(allowed)}.{other}")
        fits = isinstance(value, str) == isinstance(options[key], str)
        require(fits, f"--env-kwargs: {key} is {value!r}; give a value like {options[key]!r}.")
    require(given.get("noop_max", 1) >= 1, "envpool crashes on a noop_max under 1; give 1, for none.")
    odd = [key for key, x in given.items() if type(x) is int and x <= 0 < options[key]]
    if (odd or given.get("from_pixels")) and (problem := error_in_subprocess(env_id, given)):
        hint = "from_pixels needs OpenGL (EGL or OSMesa)" if given.get("from_pixels") else f"raise {odd[0]}"
        raise UsageError(f"envpool cannot run {env_id} with these --env-kwargs ({problem}); {hint}.")


def error_in_subprocess(env_id: str, kwargs: dict[str, Any]) -> str:
    command = [sys.executable, "-P", "-c", TRY_POOL, env_id, to_json(kwargs).decode()]
    tried = subprocess.run(command, capture_output=True, text=True)
    return (tried.stderr.strip() or "it crashed").splitlines()[-1] if tried.returncode else ""
