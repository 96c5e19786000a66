"""Turns every request to stop into a checkpoint and an exit within 10 s, even if an env hangs."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from . import jobs

GRACE = 5  # seconds that a run has to stop by itself
MORE_SIGNALS = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name)]

owns_process = False  # whether a script's command line started it, and not a caller of `main`


class Stopped(Exception):
    """Leaves the training loop after a signal."""


class Signals:
    def __init__(self) -> None:
        self.number = 0  # of the signal that has asked for a stop

    def note(self, number: int, _: object = None) -> None:
        self.number = number

    def heard(self) -> int:
        """Returns the signal that this process, or another of its job, has had."""
        if number := jobs.share_signal(self.number):
            self.number = number
        return self.number

    def gather(self, value: Any) -> tuple[list[Any], int]:
        """Returns every process's `value`, and any signal that one has had. So all stop at the same point."""
        messages = jobs.gather([self.number, value])
        heard = max(number for number, _ in messages)
        if heard:
            self.number = heard
        return [value for _, value in messages], heard

    def listen(self, stack: contextlib.ExitStack, abandon: Callable[[], None]) -> None:
        """Handles signals until `stack` closes. A thread calls `abandon` if the run does not stop in time."""
        if threading.current_thread() is not threading.main_thread():
            return  # only that one gets signals
        # The others are left alone under nohup, or if the caller has a use for them.
        numbers = [signal.SIGINT, signal.SIGTERM]
        numbers += [number for number in MORE_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, self.note))
        # Python runs no handler while the main thread is in a simulator, but writes to this socket at once.
        alarm, bell = map(stack.enter_context, socket.socketpair())
        bell.setblocking(False)
        alarm.settimeout(0.1)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(bell.fileno()))
        watcher = threading.Thread(target=self.watch, args=(alarm, numbers, abandon), daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(bell.shutdown, socket.SHUT_WR)

    def watch(self, alarm: socket.socket, numbers: list[int], abandon: Callable[[], None]) -> None:
        deadline = None
        has_rung = False
        while True:
            with contextlib.suppress(TimeoutError):
                rung = alarm.recv(1)
                if not rung:
                    return
                if rung[0] == signal.SIGINT and has_rung:
                    os._exit(128 + signal.SIGINT)  # a second Ctrl-C; checkpoints are atomic, so none is lost
                if rung[0] in numbers:
                    self.number = rung[0]
                    has_rung = True
            if self.heard():
                deadline = deadline or time.monotonic() + GRACE
                # Ctrl-C in a notebook must not end its kernel.
                if time.monotonic() > deadline and (owns_process or self.number != signal.SIGINT):
                    abandon()
