"""A time limit for many short tries in a row, where starting a timer for each would cost too much."""

import threading
import time
from collections.abc import Callable

_AGAIN_SECONDS = 0.05


class Deadline:
    """While a `with` block outlasts `seconds`, `cut_short` is called from another thread."""

    def __init__(self, seconds: float, cut_short: Callable[[], None]) -> None:
        self._seconds, self._cut_short = seconds, cut_short
        self._lock = threading.Lock()
        self._at: float | None = None
        self._is_watched = False

    def __enter__(self) -> None:
        with self._lock:
            self._at = time.monotonic() + self._seconds
            if not self._is_watched:
                self._is_watched = True
                threading.Thread(target=self._watch, daemon=True).start()

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._at = None

    def _watch(self) -> None:
        while True:
            with self._lock:
                if self._at is None:
                    self._is_watched = False
                    return
                if (left := self._at - time.monotonic()) <= 0:
                    self._cut_short()
            time.sleep(max(left, _AGAIN_SECONDS))
