"""Keeps a run's step and evaluations, and decides from them when it evaluates and stops."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..files import to_json
from ..flags.declared import OPTIONS, BaseArgs
from . import sources

TASK = ("env_id", *OPTIONS, "opponents")  # the flags that make a task


def task_of(flags: Mapping[str, Any], in_training: bool = False) -> Any:
    """Returns the flags that define a task: the env, its options and the opponents.

    Scores are comparable only within a task. `in_training` leaves out the eval_* flags.
    """
    task = {name: flags.get(name) or None for name in TASK}
    task["eval_opponent_policy"] = flags.get("eval_opponent_policy", "self")
    for flag in sources.named_by(flags).keys() & sources.OPPONENT_FLAGS:
        opponent = sources.record_of(flags, flag)
        task[flag] = opponent["id"], opponent["step"]
    return json.loads(to_json({k: x for k, x in task.items() if not (in_training and k.startswith("eval_"))}))


def early_stop(scores: list[float], target_return: float | None, patience: int | None) -> str | None:
    """Returns the reason for which a run with these evaluations stops, if it does."""
    if scores and target_return is not None and scores[-1] >= target_return:
        return f"reached --target-return {target_return:g}"
    if scores and patience and len(scores) - 1 - scores.index(max(scores)) >= patience:
        return f"no new best within --patience {patience}"
    return None


class Record(NamedTuple):
    """Holds how far a run has come. Each field is a key of a checkpoint's meta."""

    step: int = 0
    evaluations: Sequence[Any] = ()  # (step, mean return), on the present task
    earlier_tasks: Sequence[Any] = ()  # the evaluations on each task before it
    task_changes: Sequence[Any] = ()  # the "step" of each change, and the flags of the task that it ended
    called_off: bool = False  # whether `on_evaluation` has stopped the run

    def with_evaluation(self, score: float) -> Record:
        return self._replace(evaluations=[*self.evaluations, (self.step, score)])

    def on_new_task(self, old_flags: Mapping[str, Any]) -> Record:
        change = {"step": self.step} | {name: old_flags.get(name) for name in TASK}
        return Record(self.step, (), [*self.earlier_tasks, self.evaluations], [*self.task_changes, change])

    def all_evaluations(self) -> list[tuple[int, float]]:
        return [pair for task in (*self.earlier_tasks, self.evaluations) for pair in task]

    def has_passed(self, period: int, since: int) -> bool:
        """Returns whether a multiple of `period` lies between the step `since` and this one."""
        return period > 0 and self.step // period > since // period

    def early_stop_reason(self, args: BaseArgs) -> str | None:
        if self.called_off:
            return "on_evaluation said so"
        return early_stop([score for _, score in self.evaluations], args.target_return, args.patience)

    def stop_reason(self, args: BaseArgs) -> str | None:
        if reason := self.early_stop_reason(args):
            return f"stopped early at step {self.step:,}: {reason}"
        if self.step >= args.total_timesteps:
            return f"finished at step {self.step:,} of --total-timesteps {args.total_timesteps:,}"
        return None

    def is_evaluation_due(self, args: BaseArgs) -> bool:
        """Returns True before training, every --eval-every steps, and at the run's end."""
        if not args.eval_episodes or not self.evaluations:
            return args.eval_episodes > 0
        last, _ = self.evaluations[-1]
        return last < self.step and (bool(self.stop_reason(args)) or self.has_passed(args.eval_every, last))

    def has_work_left(self, args: BaseArgs) -> bool:
        return self.is_evaluation_due(args) or not self.stop_reason(args)
