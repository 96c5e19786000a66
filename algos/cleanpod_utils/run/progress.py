"""Measures the speed of a launch, and writes its progress line."""

import sys
import time
from collections.abc import Mapping

from ..flags.declared import BaseArgs, OpponentArgs


class Progress:
    def __init__(self, args: BaseArgs, step: int) -> None:
        self.total = args.total_timesteps
        self.first_step = step
        self.cycles = 0  # in this launch
        self.timed_from = step, time.time()
        self.shown_at = 0.0
        self.latest: dict[str, float] = {}  # by tag
        has_rival = isinstance(args, OpponentArgs) and args.eval_opponent_policy != "self"
        self.shown = {"eval/return": "eval/return"} if has_rival else {"return": "charts/episodic_return"}
        self.shown["length"] = "charts/episodic_length"

    def speed(self, step: int, scalars: Mapping[str, float]) -> float:
        """Returns the steps per second up to this cycle.

        The clock starts anew after a cycle that compiled.
        """
        first, began = self.timed_from
        speed = (step - first) / (time.time() - began)
        first_update = any(tag.startswith("losses/") and tag not in self.latest for tag in scalars)
        if not self.cycles or first_update:
            self.timed_from = step, time.time()
        self.cycles += 1
        self.latest |= {**scalars, "charts/SPS": speed}
        return speed

    def line(self, step: int) -> str | None:
        now = time.time()
        if now - self.shown_at < (0.2 if sys.stdout.isatty() else 15) and step < self.total:
            return None
        self.shown_at = now
        learning = (
            {"entropy": "losses/entropy"} if "losses/entropy" in self.latest else {"Q": "losses/q_values"}
        )
        words = [f"{min(1, step / self.total):4.0%}| step {step:,}"]
        for name, tag in (self.shown | learning).items():
            if (x := self.latest.get(tag)) is not None:
                words.append(f"{name} {x:.3g}" if abs(x) < 100 else f"{name} {x:,.0f}")
        if step > self.timed_from[0]:
            speed = self.latest["charts/SPS"]
            seconds = max(0, self.total - step) / speed
            left = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:,.0f} min"
            words += [f"{speed:,.0f} steps/s", f"{left} left"]
        return "  ".join(words)
