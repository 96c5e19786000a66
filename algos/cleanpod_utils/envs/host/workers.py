"""Steps an actor thread's envs in a process of their own."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...machine.rngs import seeded_global_rngs
from ..spaces.single import Step
from .base import Episodes, HostEnv

# Not `multiprocessing`, which would run the caller's main file again. What an env prints goes to stderr.
SERVE = """import importlib, os, sys
replies = os.dup(1)
os.dup2(2, 1)
sys.path[:0] = sys.argv[3:]
importlib.import_module(sys.argv[1]).serve(replies, int(sys.argv[2]))"""


class WorkerEnvs:
    """Steps envs in a worker process. Python envs hold the GIL, so threads would share one core."""

    fps = 30.0

    def __init__(self, env: HostEnv, seeds: Sequence[int], stack: contextlib.ExitStack) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", SERVE, __name__, str(os.getpid()), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the run, which then ends its workers
        )
        stack.callback(self.close)
        self.episodes = Episodes(len(seeds))
        self.obs = self.ask((env, seeds))

    def ask(self, request: object) -> Any:
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            raise ChildProcessError(f"a worker process ended with status {self.process.wait()}") from None

    def step(self, actions: np.ndarray) -> Step:
        step, ended = self.ask(actions)
        self.obs = step.obs
        self.episodes.ended += ended
        return step

    def render(self) -> np.ndarray:
        raise NotImplementedError("only evaluation is filmed, and it uses no worker")

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=2)  # the end of its input tells it to close its envs
        self.process.kill()
        self.process.wait()


def serve(replies: int, parent: int) -> None:
    """Runs a worker process: it opens the envs, and steps them until its input ends."""

    def follow_parent() -> None:  # even after `kill -9`, and even if an env hangs
        while os.getppid() == parent or sys.platform == "win32":
            time.sleep(0.1)
        os._exit(1)

    def reply(message: object) -> None:
        try:
            pickle.dump(message, pipe)
            pipe.flush()
        except BrokenPipeError:  # the run has ended, and `follow_parent` has yet to notice
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    requests: Any = sys.stdin.buffer
    env, seeds = pickle.load(requests)
    with seeded_global_rngs(seeds[0]), contextlib.ExitStack() as stack, open(replies, "wb") as pipe:
        envs = env.open(seeds, stack)
        reply(envs.obs)
        while requests.peek(1):
            reply((envs.step(pickle.load(requests)), envs.episodes.take()))
