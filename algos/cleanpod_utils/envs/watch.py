"""Keeps an eye on what envs give in training, to tell why a run does not learn, or why it has failed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .spaces import Obs

HUGE = 1e19  # about where a square overflows in float32


class Watch:
    def __init__(self) -> None:
        self.first: dict[str, Any] = {}  # by what was seen, as "reward"
        self.varied: set[str] = set()
        self.culprit = ""  # the first number that was not finite, or nearly so

    def see(self, what: str, batch: Any) -> None:
        if what not in self.varied and (batch != self.first.setdefault(what, batch[0])).any():
            self.varied.add(what)

    def see_steps(self, observations: Sequence[Obs], rewards: Sequence[Any]) -> None:
        for obs in observations:
            if obs.image is not None:
                self.see("image", obs.image)
        if observations[0].vector is not None:
            self.see_numbers("vector", np.concatenate([obs.vector for obs in observations]))
        self.see_numbers("reward", np.concatenate(rewards))

    def see_numbers(self, what: str, batch: np.ndarray) -> None:
        self.see(what, batch)
        if not self.culprit and not float(abs(batch).max(initial=0)) < HUGE:  # NaN fails any comparison
            place = np.unravel_index(np.argmax(abs(batch)), batch.shape)  # NaN is the largest
            name = "a reward" if what == "reward" else f"observation {place[-1]}"
            self.culprit = f"{name} = {batch[place]:g}"

    def is_constant(self, *whats: str) -> bool:
        return any(what in self.first for what in whats) and not self.varied.intersection(whats)


WATCH = Watch()  # of the latest run, as actor threads have no `Run`
