"""Threads for couriers: as many as are blocked at once, and one to spare."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

_MOST_SPARE = 4


class Crew:
    """Unlike a pool's, its size has no limit, so no job waits for a stuck one. The caller never waits."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._spare = 1
        self._hire()

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def dismiss(self) -> None:
        self._jobs.put(None)

    def _hire(self) -> None:
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while job := self._jobs.get():
            with self._lock:
                was_last, self._spare = self._spare == 1, max(self._spare - 1, 1)
            if was_last:
                self._hire()
            job()
            with self._lock:
                if self._spare >= _MOST_SPARE:
                    return
                self._spare += 1
        self.dismiss()  # the next one
