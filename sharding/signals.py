"""SIGINT, SIGTERM and SIGHUP, put off until the loop reaches a point at which it can stop."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from sharding.errors import LAUNCHED, Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Ctrl-C reaches a rank from the terminal, and again from its launcher.
_SAME_SIGNAL_SECONDS = 0.5


class StopSignal:
    """While entered, the first signal asks for a stop and the second exits at once."""

    def __init__(self, notice: str = "Stopping once the last finished step is saved.") -> None:
        self.number, self._notice = 0, notice
        self._asked_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # As under nohup.
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def raise_if_asked(self) -> None:
        if self.number:
            raise Interrupted(self.number)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if LAUNCHED in os.environ:
            self.number = number
        elif not self.number:
            self.number, self._asked_at = number, time.monotonic()
            with suppress(OSError):  # The terminal may have hung up.
                os.write(2, f"\n{self._notice} A second signal exits at once.\n".encode())
        # A closing terminal sends SIGHUP more than once, and must not abort a save that Ctrl-C began.
        elif number != signal.SIGHUP and time.monotonic() - self._asked_at > _SAME_SIGNAL_SECONDS:
            os._exit(128 + number)
