"""A run in progress: its folder, its counters, and when it evaluates, saves and stops."""

import contextlib
import dataclasses
import importlib.util
import json
import math
import os
import re
import shlex
import statistics
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, Self, SupportsFloat

import numpy as np
from jax.experimental import multihost_utils

from ..arrays import is_finite
from ..envs import watch
from ..envs.host import Episode, HostEnv
from ..errors import SaveError, require, warn
from ..files import free_name, to_json
from ..flags.declared import OPTIONS, BaseArgs, HostArgs
from ..flags.saving import env_of, is_plain, saved_form
from ..learn.moments import forget_counts
from ..machine import jobs, terminal
from ..machine.calls import quick_jit
from ..machine.rngs import seeded_global_rngs
from ..machine.stops import Signals, Stopped
from ..play.evaluation import evaluate, means_of, totals_of
from ..play.policy import Player
from ..play.seeds import Agents
from . import advice, checkpoints, folders, history, logs, replay_file, sources
from .advice import not_finite, require_finite
from .checkpoints import State
from .launch import safe_to_import
from .outcome import Result, early_stop
from .progress import Progress
from .warm_start import UNUSED_SOURCE

SIGPIPE = 13
TASK = ("env_id", *OPTIONS, "opponents")
Hook = Callable[[int, dict[str, float]], object] | None  # (step, an evaluation's tags) -> whether to stop
is_all_finite = quick_jit(is_finite)  # on the devices, so that no array has to move


def task_of(flags: Mapping[str, Any], in_training: bool = False) -> Any:
    """What decides whether two scores compare, of flags in their `saved_form`; or only what is trained on."""
    task = {name: flags.get(name) or None for name in TASK}
    task["eval_opponent_policy"] = flags.get("eval_opponent_policy", "self")
    for flag in sources.named_by(flags).keys() & sources.PLAYED:
        opponent = sources.record_of(flags, flag)
        task[flag] = opponent["id"], opponent["step"]
    return json.loads(to_json({k: x for k, x in task.items() if not (in_training and k.startswith("eval_"))}))


class Run(Generic[State]):
    """A `with` block around training. It resumes if `args` say so, and saves however the block ends.

    After a signal it then raises SystemExit(128 + signal). In a job of several processes each has a Run,
    but only process 0 evaluates and touches the folder.

    A resume fills the arrays of `replay` in, if `save_replay` had them written with each checkpoint.
    A resume on another env passes the saved state through `for_new_env`.
    """

    def __init__(
        self,
        args: BaseArgs,
        script: str,
        state: State,
        spaces: Any,
        on_evaluation: Hook = None,
        replay: dict[str, np.ndarray] | None = None,
        save_replay: bool = False,
        for_new_env: Callable[[State], State] = forget_counts,
    ) -> None:
        lacks = f"{Path(script).name} does not handle"
        require(not args.evaluate, f"{lacks} --evaluate; its main must do that in the place of a Run.")
        require(not UNUSED_SOURCE.get(), f"{lacks} --init-from; its main must call utils.warm_start.")
        self.args = args
        self.script = Path(script)
        self.spaces = spaces
        require(
            args.eval_episodes or not on_evaluation, "on_evaluation needs evaluations; raise eval_episodes."
        )
        self.on_evaluation = on_evaluation
        self.is_called_off = False  # by that
        self.replay = replay if args.num_processes == 1 else None  # in a job, each has only a shard
        if save_replay and self.replay is None:
            warn("a job of several processes saves no replay; a resume refills it.")
        self.save_replay = save_replay
        self.for_new_env = for_new_env
        self.leads = jobs.leads()

        self.state = state  # after the last whole cycle
        self.step = 0
        self.evaluations: list[tuple[int, float]] = []  # (step, mean return), on the present task
        self.earlier_tasks: list[list[tuple[int, float]]] = []  # the same, before each resume on another
        self.task_changes: list[dict[str, Any]] = []  # the "step" of each, and the flags of the task before
        self.former_task: dict[str, Any] | None = None  # the flags in the folder, until a new task is saved
        self.saved = (0, 0)  # the step and the number of evaluations in the newest checkpoint
        self.began = time.time()  # less the seconds of earlier launches

        self.logs: logs.Logs | None = None
        self.waits: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=25))  # of the latest cycles
        self.notes: set[str] = set()  # that have been printed
        self.signals = Signals()
        self.busy = threading.RLock()  # against the thread that saves a run which hangs

    # ------------------------------------------------------------------------- What a training loop uses

    @property
    def finished(self) -> bool:
        return bool(self.why_finished())

    def why_finished(self) -> str:
        """Or "", if training goes on."""
        args = self.args
        if reason := self.why_early():
            return f"stopped early at step {self.step:,}: {reason}"
        if self.step >= args.total_timesteps:
            return f"finished at step {self.step:,} of --total-timesteps {args.total_timesteps:,}"
        return ""

    def why_early(self) -> str:
        if self.is_called_off:
            return "on_evaluation said so"
        scores = [score for _, score in self.evaluations]
        return early_stop(scores, self.args.target_return, self.args.patience)

    @property
    def evaluation_due(self) -> bool:
        """Before training, every --eval-every steps, and at the end."""
        if not self.args.eval_episodes:
            return False
        if not self.evaluations:
            return True
        last, _ = self.evaluations[-1]
        return last < self.step and (self.finished or self.has_passed(self.args.eval_every, last))

    def evaluate(self, env: HostEnv, player: Player) -> None:
        scores = {}
        if self.leads:
            scores = evaluate(
                self.args, env, player, self.dir, self.step, lambda: bool(self.signals.number)
            ).scores
        self.log_evaluation(scores)

    def log_evaluation(self, scores: Mapping[str, float]) -> None:
        """In a job, those of process 0 count."""
        (scores, *_), signal = self.exchange(scores)
        if signal:  # which may have cut the evaluation short
            raise Stopped
        if not math.isfinite(scores["eval/return"]):
            not_finite(f"eval/return is {scores['eval/return']}", self.step)
        with self.busy:
            self.log(self.step, scores)
            self.evaluations.append((self.step, float(scores["eval/return"])))
        self.progress.latest["eval/return"] = scores["eval/return"]
        self.say(f"step {self.step:,}: eval/return {scores['eval/return']:.6g}")
        if scores["eval/cut_off"]:
            self.say(f"{scores['eval/cut_off']:g} episodes cut off by --eval-max-steps")
        self.save_if_due()
        answer = self.on_evaluation and self.on_evaluation(
            self.step, {k: float(x) for k, x in scores.items()}
        )
        self.is_called_off = any(jobs.gather(bool(answer)))
        if self.is_called_off:
            self.saved = self.step, -1  # so that the checkpoint gets to tell of it
        if self.why_early():
            self.log(self.step, {history.STOPPED_EARLY: 1})

    def end_cycle(
        self, state: State, steps: int, scalars: Mapping[str, SupportsFloat], episodes: Sequence[Episode] = ()
    ) -> None:
        """Logs a cycle of `steps` env steps. Its state is the one to save from now on.

        The run ends here after a signal, or if the state or a scalar under losses/ is not finite.
        """
        cure = "call run.evaluate when run.evaluation_due, or give --eval-episodes 0"
        is_skipped = self.evaluation_due and not self.evaluations and self.progress.cycles
        require(not is_skipped, f"{self.script.name} does not evaluate; {cure}.")
        step = self.step + steps
        row = {tag: float(value) for tag, value in scalars.items()}
        totals, signal = self.exchange(totals_of(episodes))
        for tag, value in row.items():
            if tag.startswith("losses/") and not math.isfinite(value):
                not_finite(f"{tag} is {value}", step)
            if tag in ("time/actor_wait", "time/learner_wait"):
                self.waits[tag].append(value)
        if not is_all_finite(state):
            require_finite(state, "the state", step)  # which names the array

        row |= means_of(totals)
        if count := sum(own.get("charts/episodic_return", (0, 0))[1] for own in totals):
            row[history.EPISODES] = count
        row["charts/SPS"] = self.progress.speed(step, row)
        with self.busy:
            self.log(step, row)
            self.state = state
            self.step = step
        if line := self.progress.line(step):
            self.say(line, passing=True)
        self.warn_of_no_learning(row, episodes)
        if signal:
            raise Stopped
        self.save_if_due()

    def warn_of_no_learning(self, row: Mapping[str, float], episodes: Sequence[Episode]) -> None:
        for scores in episodes or [dict(row)]:
            if returns := [
                x for tag, x in scores.items() if re.match("(charts|agent)/.*episodic_return$", tag)
            ]:
                watch.WATCH.see("return", np.array([returns]))
        steps = self.step - self.progress.first_step
        if self.progress.cycles >= 3 and (steps >= 2000 or self.finished):
            is_late = steps > 2000 * (self.args.num_envs or 1) or self.finished
            for note in advice.why_no_learning("return" in watch.WATCH.first, is_late):
                if note not in self.notes:
                    self.notes.add(note)
                    self.say(note)

    def raise_if_stopped(self) -> None:
        """For a loop that waits. A job stops only at a cycle's end, where no process is left hanging."""
        if self.signals.number and self.args.num_processes == 1:
            raise Stopped

    def wait_for(self, futures: Sequence[Future[Any]]) -> list[Any]:
        """Returns the results of the actors' futures. It raises at once if one fails, or at a signal."""
        waiting = set(futures)
        while waiting:
            done, waiting = wait(waiting, timeout=0.1, return_when=FIRST_EXCEPTION)
            self.raise_if_stopped()
            for error in filter(None, map(Future.exception, done)):
                raise RuntimeError(f"an actor failed after step {self.step}") from error
        return [future.result() for future in futures]

    def say(self, message: str, passing: bool = False) -> None:
        try:
            if self.leads:
                terminal.show(message, passing)
        except BrokenPipeError:  # `| head` has read enough
            self.signals.note(self.signals.number or SIGPIPE)
        except OSError:  # the terminal has hung up
            pass

    def result(self) -> Result:
        scores = [score for task in (*self.earlier_tasks, self.evaluations) for _, score in task]
        return Result(self.dir, self.step, scores)

    # ------------------------------------------------------------------------------------------ Opening

    def __enter__(self) -> Self:
        require(
            not self.args.track or importlib.util.find_spec("wandb"),
            "--track needs Weights & Biases; install it with: pip install wandb",
        )
        with contextlib.ExitStack() as stack:
            opened = jobs.from_leader(lambda: self.open_folder(stack))
            folder, self.step, self.evaluations, self.is_called_off = opened
            self.dir = Path(folder)
            if self.args.num_processes > 1:
                self.state = multihost_utils.broadcast_one_to_all(self.state)
            self.progress = Progress(self.args, self.step)
            self.signals.listen(stack, self.abandon)
            stack.enter_context(seeded_global_rngs(self.args.seed + self.args.process_id))
            self.resources = stack.pop_all()
        return self

    def open_folder(self, stack: contextlib.ExitStack) -> tuple[str, int, list[tuple[int, float]], bool]:
        """Returns what the other processes of a job need to know."""
        self.dir, self.lock = folders.claim(self.args)
        stack.callback(self.lock.release)
        self.lock_file = (self.dir / ".lock").stat()
        self.info = self.resume() if self.args.resume else folders.new_info(self.dir, self.script)
        if self.evaluation_due or not self.finished:
            if not self.former_task:  # a new one may yet fail, and must then leave the run as it was
                self.write_settings()
            self.logs = logs.Logs(self.args, self.dir, self.began, self.info.get("id"), stack)
            self.say(f"run folder: {self.dir}")
            self.say(f"{self.args.env_id}: {self.spaces.summary()}")
            for line in advice.layout(self.args):
                self.say(line)
        return str(self.dir), self.step, self.evaluations, self.is_called_off

    def write_settings(self) -> None:
        folders.write_settings(
            self.dir, self.args, self.script, self.info | {"task_changes": self.task_changes}
        )

    def resume(self) -> dict[str, Any]:
        """Returns `run.json`. Nothing in the folder changes until all that could be refused has been read."""
        info = checkpoints.read_info(self.dir, self.script)
        checkpoint = checkpoints.to_resume(self.dir, quiet=True)  # again, now that no other run can write
        if checkpoint:
            self.restore(checkpoint)
        else:
            cure = "copy its checkpoints/ too, or start a new run in another folder"
            require(
                folders.died_unsaved(self.dir, info),
                f"{self.dir} has a log but no checkpoint to go on from; {cure}.",
            )
        if self.finished and not self.evaluation_due:
            return info

        path = self.dir / "replay.npz"
        has_replay = self.step and path.exists() and not self.has_other_env()
        if self.replay and has_replay and replay_file.load_replay(path, self.replay, self.spaces):
            self.say(f"replay restored from {path}")
        was_evaluated = any(self.step in dict(task) for task in (*self.earlier_tasks, self.evaluations))
        folders.take_back(self.dir, self.args, self.step, was_evaluated, self.began)
        self.say(f"resuming at step {self.step:,}" if checkpoint else "no checkpoint yet: starting again")
        return info

    def restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        meta = checkpoint.meta
        fresh: Any = self.state
        if meta["format"] < checkpoints.FORMAT:
            self.say("an earlier release wrote this run; it goes on with today's method")
        if isinstance(fresh, Agents) and task_of(meta["args"], True) != task_of(saved_form(self.args), True):
            checkpoint = checkpoint.with_part("actors/", fresh.actors)
        self.state = checkpoint.restore(self.state)
        self.step = checkpoint.step
        self.evaluations = meta["evaluations"]
        self.earlier_tasks = meta["earlier_tasks"]
        self.task_changes = meta["task_changes"]
        self.saved = self.step, len(self.evaluations)
        self.began -= meta["seconds"]
        if task_of(meta["args"]) == task_of(saved_form(self.args)):
            self.is_called_off = meta["called_off"] and self.args.auto_resume  # --resume asks for more
            return
        self.say("the task has changed: the best score and the patience count from here")
        self.former_task = meta["args"]
        self.task_changes.append({"step": self.step} | {name: meta["args"].get(name) for name in TASK})
        self.earlier_tasks.append(self.evaluations)
        self.evaluations = []
        self.saved = self.step, -1
        if self.has_other_env():
            self.state = self.for_new_env(self.state)

    def has_other_env(self) -> bool:
        """Than the one that the saved state and replay are of."""
        return self.former_task is not None and env_of(self.former_task) != env_of(saved_form(self.args))

    # ------------------------------------------------------------------------------- Logging and saving

    def exchange(self, value: Any) -> tuple[list[Any], int]:
        """Every process's `value`, and a signal that any of them has had. So all stop at the same point."""
        messages = jobs.gather([self.signals.number, value])
        signal = max(number for number, _ in messages)
        if signal:
            self.signals.note(signal)
        return [value for _, value in messages], signal

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if self.logs:
            self.dir = folders.follow(self.dir, self.lock_file)
            self.logs.write(step, scalars)

    def has_passed(self, period: int, since: int) -> bool:
        """Whether a multiple of `period` lies between the step `since` and this one."""
        return period > 0 and self.step // period > since // period

    def save_if_due(self) -> None:
        if self.evaluation_due:
            return  # that comes first, so that the checkpoint has its score
        ranked = checkpoints.best_first(self.evaluations)
        is_best = bool(ranked) and ranked[0] == self.step
        if is_best or self.former_task or self.has_passed(self.args.checkpoint_every, self.saved[0]):
            self.save()

    def save(self) -> None:
        with self.busy:
            if not self.logs or self.saved == (self.step, len(self.evaluations)):
                return
            self.dir = folders.follow(self.dir, self.lock_file)
            self.logs.sync()
            try:
                self.write_checkpoint()
            except OSError:
                if folders.follow(self.dir, self.lock_file) == self.dir:
                    raise
                self.saved = self.step, -1
                self.save()  # the folder has just been moved

    def write_checkpoint(self) -> None:
        with self.busy:
            replay = self.dir / "replay.npz"
            if self.has_other_env() and replay.exists():
                self.say(f"the replay of the other env is kept as {replay.rename(free_name(replay))}")
            if self.former_task:
                self.write_settings()
            meta = {
                "step": self.step,
                "seconds": time.time() - self.began,
                "evaluations": self.evaluations,
                "earlier_tasks": self.earlier_tasks,
                "task_changes": self.task_changes,
                "called_off": self.is_called_off,
                "args": saved_form(self.args),
                "spaces": dataclasses.asdict(self.spaces),
            }
            checkpoints.save(self.dir, self.state, meta)
            (self.dir / folders.UNSAVED).unlink(missing_ok=True)
            self.former_task = None
            self.saved = self.step, len(self.evaluations)
            if self.replay and self.save_replay:
                replay_file.save_replay(self.dir / "replay.npz", self.replay)

    # ------------------------------------------------------------------------------------------- Ending

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        with self.resources:
            has_failed = error is not None and kind is not Stopped
            if not (has_failed and self.former_task):
                self.save()
            if not has_failed:
                jobs.gather(None)  # no process leaves while process 0 still writes
            elif not self.came_of_a_signal(error):
                return  # and the error passes on
        if error:
            self.say(self.how_to_go_on())
            sys.exit(128 + self.signals.number)
        self.say(self.why_finished() if self.logs else f"nothing to do: this run {self.why_finished()}")
        self.name_the_bottleneck()

    def name_the_bottleneck(self) -> None:
        if isinstance(self.args, HostArgs) and len(self.waits) == 2:
            actors = statistics.median(self.waits["time/actor_wait"])
            learner = statistics.median(self.waits["time/learner_wait"])
            self.say(advice.bottleneck(self.args, actors, learner))

    def came_of_a_signal(self, error: BaseException | None) -> bool:
        """A signal to a whole job also ends simulators and workers, and may reach them first."""
        if isinstance(error, SaveError) or not isinstance(error, Exception):
            return False
        time.sleep(0.3)
        return bool(self.signals.heard())

    def abandon(self) -> None:
        """Saves and ends the process, from another thread, while the main one is stuck."""
        with self.busy:
            try:
                self.save()
            except Exception as error:
                print(f"error: {error}", file=sys.stderr)
                os._exit(1)
            if self.leads:
                self.say(self.how_to_go_on())
                self.lock.release()  # where there is no flock, it would outlive this process
                if self.args.num_processes > 1:
                    time.sleep(1)  # the others leave first: they would abort if they lost the coordinator
            os._exit(128 + self.signals.number)

    def how_to_go_on(self) -> str:
        words = ["--resume", str(self.dir)]
        if not safe_to_import(self.args.env_id, self.dir):
            words += ["--env-id", self.args.env_id]
        line = f"stopped at step {self.step:,}; go on with {shlex.join(words)}"
        objects = [name for name in OPTIONS if not is_plain(getattr(self.args, name))]
        return f"{line}, from Python, with the same {' and '.join(objects)}" if objects else line
