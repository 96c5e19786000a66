"""Allocates a replay's rings, in which a stack of frames takes the room of one frame."""

import jax
import numpy as np

from ..arrays import Array, Tree
from ..envs.host.base import HostEnv
from ..envs.spaces.single import Obs
from ..flags.declared import BaseArgs
from ..machine.limits import bytes_of, require_memory


class Frames:
    """Stores each env's images as windows on a ring of planes, so that overlapping stacks share planes."""

    def __init__(self, shape: tuple[int, ...], num_envs: int, capacity: int) -> None:
        self.shape = shape  # [C, H, W]
        self.depth = shape[0]
        self.planes = np.zeros((capacity + 2 * self.depth, num_envs, shape[1] * shape[2]), np.uint8)
        self.written = np.zeros(num_envs, np.int64)  # planes so far; positions count on past the ring's end

    def add(self, env: int, image: np.ndarray) -> int:
        """Stores what is new in `image`, and returns the position of its first plane."""
        planes = image.reshape(self.depth, -1)
        ring = self.planes[:, env]
        end = int(self.written[env])
        shared = min(self.depth - 1, end)
        while shared and not np.array_equal(ring[np.arange(end - shared, end) % len(ring)], planes[:shared]):
            shared -= 1
        for position, plane in enumerate(planes[shared:], end):
            ring[position % len(ring)] = plane
        self.written[env] += self.depth - shared
        return end - shared

    def read(self, env: Array, position: Array) -> np.ndarray:
        rows = (position[..., None] + np.arange(self.depth)) % len(self.planes)
        return self.planes[rows, env[..., None]].reshape(*position.shape, *self.shape)

    def oldest(self) -> np.ndarray:
        """Returns the first position that each env still has."""
        return self.written - len(self.planes)

    def arrays(self) -> dict[str, np.ndarray]:
        return {"planes": self.planes, "planes_written": self.written}


def planes_per_step(env: HostEnv) -> float:
    """Returns the room that a step needs. Only playing shows whether an image's channels are a stack."""
    if not env.spaces.pixels:
        return 0
    frames = Frames(env.spaces.blank_obs.image.shape[1:], num_envs=1, capacity=0)
    planes = 1
    with env.for_a_try() as envs:
        position = frames.add(0, envs.obs.image)
        rng = np.random.default_rng(0)
        for _ in range(32):
            step = envs.step(env.spaces.random_actions(envs.obs, rng))
            planes = max(planes, frames.add(0, step.final_obs.image) - position)
            position = frames.add(0, step.obs.image)
    return planes * 1.06  # with a margin for first observations; beyond it, the oldest steps go early


def stored_form(obs: Obs) -> Obs:
    """Returns one observation as replay holds it, with a position in `Frames` for its image."""
    obs = jax.tree.map(lambda x: x[0], obs)
    return obs if obs.image is None else obs._replace(image=np.int64(0))


def make_rings(args: BaseArgs, env: HostEnv, row: Tree, length: int, more_bytes: float = 0) -> Tree:
    """Returns an array [length, envs, ...] for each in `row`, and `Frames` if the env has images.

    Each row takes `more_bytes` elsewhere. In a job, each process has a shard with its own envs.
    """
    envs = args.num_envs // args.num_processes
    image = env.spaces.blank_obs.image
    planes = planes_per_step(env)
    size = length * envs * (bytes_of(row) + more_bytes + (0 if image is None else planes * image[0, 0].size))
    require_memory(f"a replay of {length * args.num_envs:,} steps", size, "--buffer-size")
    print(f"replay: {length * envs:,} steps in {size / 1e9:.2f} GB")
    rings = jax.tree.map(lambda x: np.zeros((length, envs, *x.shape), x.dtype), row)
    return rings, None if image is None else Frames(image.shape[1:], envs, int(length * planes))
