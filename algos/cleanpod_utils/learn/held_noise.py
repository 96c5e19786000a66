"""Holds random actions for some steps, so that exploration keeps its direction."""

from collections.abc import Sequence

import numpy as np

from ..arrays import Array


class HeldNoise:
    """Keeps the noise of every second env for n steps, with a chance in proportion to 1 / n^2.

    The durations are those of Dabney et al. 2021, arxiv.org/abs/2006.01782. The other envs draw anew at each
    step, as some tasks need.
    """

    def __init__(self, longest: int, rngs: Sequence[np.random.Generator], indices: Array) -> None:
        """Holds the noise of the envs `indices`, for at most `longest` steps."""
        self.longest = longest
        self.holds = indices % 2 == 0
        self.rngs = rngs
        self.held: Array = None
        self.left = np.zeros(len(rngs), int)  # steps for which that stays

    def hold(self, noise: np.ndarray) -> np.ndarray:
        """Takes and returns noise [steps, envs, ...]. Noise of 0 is no exploration, and is never kept."""
        if self.longest == 1:
            return noise
        noise = noise.copy()
        durations = np.minimum([rng.zipf(2, len(noise)) for rng in self.rngs], self.longest).T
        for drawn, duration in zip(noise, durations):
            kept = self.left > 0
            if kept.any():
                drawn[kept] = self.held[kept]
            explores = drawn.reshape(len(drawn), -1).any(axis=1)
            self.left = np.where(kept, self.left, duration * explores * self.holds) - 1
            self.held = drawn
        return noise
