"""Takes care of all that surrounds a training loop: resuming, evaluating, logging, saving and stopping."""

import contextlib
import importlib.util
import math
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..arrays import is_finite
from ..envs.host.base import Episode, HostEnv
from ..envs.spaces import summaries
from ..errors import SaveError, require, warn
from ..flags.declared import OPTIONS, BaseArgs
from ..flags.saving import is_plain
from ..learn.moments import forget_counts
from ..machine import jobs, terminal
from ..machine.rngs import seeded_global_rngs
from ..machine.stops import Signals, Stopped
from ..play.evaluation import Evaluation, evaluate, means_of
from ..play.policy import Player
from . import diagnostics, history
from .launch import safe_to_import
from .outcome import Result
from .progress import Progress
from .record import Record
from .store import Store

SIGPIPE = 13
Hook = Callable[[int, dict[str, float]], object] | None  # (step, an evaluation's tags) -> whether to stop
is_all_finite = jax.jit(is_finite)  # runs on the devices, so that no array has to move


class Run[State]:
    """Wraps training in a `with` block, which resumes if `args` say so and saves however it ends.

    After a signal it raises SystemExit(128 + signal). In a job of several processes each has a Run, but only
    process 0 evaluates and touches the folder.

    A resume fills in the arrays of `replay`, if `save_replay` had them written with each checkpoint.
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
        require(not args.evaluate, f"{lacks} --evaluate; its main must return before it makes a Run.")
        ignores_source = args.init_from and not args.resume and "parts" not in args.sources["init_from"]
        require(not ignores_source, f"{lacks} --init-from; its main must call utils.warm_start.")
        require(
            args.eval_episodes or not on_evaluation, "on_evaluation needs evaluations; raise eval_episodes."
        )
        hint = "--track needs Weights & Biases; install it with: pip install wandb"
        require(not args.track or importlib.util.find_spec("wandb"), hint)
        if save_replay and args.num_processes > 1:
            warn("a job of several processes saves no replay; a resume refills it.")

        self.args = args
        self.script = Path(script)
        self.state = state  # after the last whole cycle
        self.spaces = spaces
        self.on_evaluation = on_evaluation
        self.replay = replay if args.num_processes == 1 else None  # in a job, each process has only a shard
        self.save_replay = save_replay
        self.for_new_env = for_new_env
        self.record = Record()
        self.store: Store | None = None
        self.symptoms = diagnostics.Symptoms()
        self.signals = Signals()
        self.busy = threading.RLock()  # keeps out the thread that saves a run which hangs

    # ------------------------------------------------------------------------- What a training loop uses

    @property
    def step(self) -> int:
        return self.record.step

    @property
    def dir(self) -> Path:
        return self.store.dir if self.store else self.leaders_dir

    @property
    def finished(self) -> bool:
        return bool(self.record.stop_reason(self.args))

    @property
    def evaluation_due(self) -> bool:
        return self.record.is_evaluation_due(self.args)

    def evaluate(self, env: HostEnv, player: Player) -> None:
        self.evaluate_with(
            lambda: evaluate(self.args, env, player, self.dir, self.step, lambda: bool(self.signals.number))
        )

    def evaluate_with(self, play: Callable[[], Evaluation]) -> None:
        """Has process 0 call `play`, and then logs, saves and stops as its scores require."""
        (scores, *_), signal = self.signals.gather(play().scores if self.store else {})
        if signal:  # it may have cut the evaluation short
            raise Stopped
        scores = {tag: float(x) for tag, x in scores.items()}
        if not math.isfinite(scores["eval/return"]):
            diagnostics.not_finite(f"eval/return is {scores['eval/return']}", self.step)
        self.advance(self.state, self.record.with_evaluation(scores["eval/return"]), scores)
        self.progress.latest["eval/return"] = scores["eval/return"]
        self.say(f"step {self.step:,}: eval/return {scores['eval/return']:.6g}")
        if scores["eval/cut_off"]:
            self.say(f"{scores['eval/cut_off']:g} episodes cut off by --eval-max-steps")
        self.save(if_due=True)
        answer = self.on_evaluation and self.on_evaluation(self.step, scores)
        self.record = self.record._replace(called_off=any(jobs.gather(bool(answer))))
        if self.record.early_stop_reason(self.args):
            self.advance(self.state, self.record, {history.STOPPED_EARLY: 1})

    def end_cycle(
        self, state: State, steps: int, scalars: Mapping[str, SupportsFloat], episodes: Sequence[Episode] = ()
    ) -> None:
        """Logs a cycle of `steps` env steps, whose state is the one to save from now on.

        The run ends here after a signal, or if the state or a scalar under losses/ is not finite.
        """
        hint = "call run.evaluate when run.evaluation_due, or give --eval-episodes 0"
        is_skipped = self.evaluation_due and not self.record.evaluations and self.progress.cycles
        require(not is_skipped, f"{self.script.name} does not evaluate; {hint}.")
        step = self.step + steps
        row = {tag: float(value) for tag, value in scalars.items()}
        shares, signal = self.signals.gather(list(episodes))
        episodes = sum(shares, [])
        if not is_all_finite(state):
            diagnostics.require_finite(state, "the state", step)
        for tag, value in row.items():
            if tag.startswith("losses/") and not math.isfinite(value):
                diagnostics.not_finite(f"{tag} is {value}", step)

        if episodes:
            row |= means_of(episodes) | {history.EPISODES: len(episodes)}
        row["charts/SPS"] = self.progress.speed(step, row)
        self.advance(state, self.record._replace(step=step), row)
        if line := self.progress.line(step):
            self.say(line, transient=True)
        self.symptoms.see(episodes or [row])
        trained = step - self.progress.first_step
        is_whole_run = self.finished and trained == step
        if self.progress.cycles >= 3 and (trained >= 2000 or is_whole_run):
            is_late = trained > 2000 * (self.args.num_envs or 1) or is_whole_run
            for note in self.symptoms.new_notes(state, is_late):
                self.say(note)
        if signal:
            raise Stopped
        self.save(if_due=True)

    def raise_if_stopped(self) -> None:
        """Raises `Stopped` if a signal such as Ctrl-C has arrived. Call it while waiting.

        In a job of several processes it does nothing: they stop together in `end_cycle`, so none hangs.
        """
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

    def say(self, message: str, transient: bool = False) -> None:
        """Prints a message, in process 0 alone. On a terminal, the next one overwrites a `transient` one."""
        try:
            if jobs.is_leader():
                terminal.show(message, transient)
        except BrokenPipeError:  # `| head` has read enough
            self.signals.note(self.signals.number or SIGPIPE)
        except OSError:  # the terminal has hung up
            pass

    def result(self) -> Result:
        return Result(self.dir, self.step, [score for _, score in self.record.all_evaluations()])

    # ---------------------------------------------------------------------------- Opening, saving, ending

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            folder, record = jobs.from_leader(lambda: self.open_folder(stack))
            self.leaders_dir = Path(folder)
            self.record = self.record if self.store else Record(*record)
            if self.args.num_processes > 1:
                self.state = multihost_utils.broadcast_one_to_all(self.state)
            self.progress = Progress(self.args, self.step)
            self.signals.listen(stack, self.save_and_kill)
            stack.enter_context(seeded_global_rngs(self.args.seed + self.args.process_id))
            self.resources = stack.pop_all()
        return self

    def open_folder(self, stack: contextlib.ExitStack) -> tuple[str, Record]:
        """Claims the folder and resumes from it. Returns what the other processes of a job need to know."""
        self.store = Store(self.args, self.script, self.spaces, self.say, stack)
        if self.args.resume:
            self.state, self.record = self.store.restore(self.state)
        if self.store.env_has_changed:
            self.state = self.for_new_env(self.state)
        if self.record.has_work_left(self.args):
            if self.args.resume:
                self.store.rewind(self.record, self.replay)
            self.store.open_logs(self.record)
            self.say(f"run folder: {self.dir}")
            self.say(f"{self.args.env_id}: {summaries.of_spaces(self.spaces)}")
            for line in diagnostics.layout(self.args):
                self.say(line)
        return str(self.dir), self.record

    def advance(self, state: State, record: Record, row: Mapping[str, float]) -> None:
        """Logs a row and takes a new state and record in one go, so that no checkpoint falls in between."""
        with self.busy:
            if self.store:
                self.store.log(record.step, row)
            self.state = state
            self.record = record

    def save(self, if_due: bool = False) -> None:
        with self.busy:
            # An evaluation that is due comes first, so that the checkpoint has its score.
            if self.store and (not if_due or not self.evaluation_due and self.store.is_save_due(self.record)):
                self.store.save(self.state, self.record, self.replay if self.save_replay else None)

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        with self.resources:
            has_failed = error is not None and kind is not Stopped
            if not (has_failed and self.store and self.store.old_flags):  # don't save a failed new task
                self.save()
            if not has_failed:
                jobs.gather(None)  # no process leaves while process 0 still writes
            elif not self.was_caused_by_a_signal(error):
                return  # and the error passes on
        if error:
            self.say(self.resume_hint())
            sys.exit(128 + self.signals.number)
        was_idle = self.store and not self.store.logs
        self.say(
            f"{'nothing to do: this run ' if was_idle else ''}{self.record.stop_reason(self.args) or ''}"
        )

    def was_caused_by_a_signal(self, error: BaseException | None) -> bool:
        """Returns whether an error came from a signal that reached a simulator or a worker first."""
        if isinstance(error, SaveError) or not isinstance(error, Exception):
            return False
        time.sleep(0.3)
        return bool(self.signals.heard())

    def save_and_kill(self) -> None:
        """Saves and ends the process from another thread, while the main one is stuck."""
        with self.busy:
            try:
                self.save()
            except Exception as error:
                print(f"error: {error}", file=sys.stderr)
                os._exit(1)
            if self.store:
                self.say(self.resume_hint())
                self.store.lock.release()  # where there is no flock, it would outlive this process
                if self.args.num_processes > 1:
                    time.sleep(1)  # the others leave first: they would abort if they lost the coordinator
            os._exit(128 + self.signals.number)

    def resume_hint(self) -> str:
        words = ["--resume", str(self.dir)]
        if not safe_to_import(self.args.env_id, self.dir):
            words += ["--env-id", self.args.env_id]
        line = f"stopped at step {self.step:,}; go on with {shlex.join(words)}"
        objects = [name for name in OPTIONS if not is_plain(getattr(self.args, name))]
        return f"{line}, from Python, with the same {' and '.join(objects)}" if objects else line
