"""Work on the next blocks while the last is being used."""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

B = TypeVar("B")
T = TypeVar("T")

_WORKERS = min(os.cpu_count() or 1, 4)
_LARGE_BYTES = 12 << 20  # only one such block waits at a time


class Ahead(Generic[T]):
    """The results of `work` on each block, in order. Only a few are held at a time."""

    def __init__(self, blocks: Iterable[B], work: Callable[[B], T]) -> None:
        self._started: queue.Queue[Future[T] | BaseException | None] = queue.Queue(_WORKERS)
        threading.Thread(target=self._start_all, args=(blocks, work), daemon=True).start()

    def __iter__(self) -> Iterator[T]:
        while (started := self._started.get()) is not None:
            if isinstance(started, BaseException):
                raise started
            self._started.task_done()
            yield started.result()

    @property
    def is_dry(self) -> bool:
        """Whether nothing more has arrived yet."""
        return self._started.empty()

    def _start_all(self, blocks: Iterable[B], work: Callable[[B], T]) -> None:
        try:
            with ThreadPoolExecutor(_WORKERS) as workers:
                for block in blocks:
                    self._started.put(workers.submit(work, block))
                    if isinstance(block, bytes) and len(block) > _LARGE_BYTES:
                        self._started.join()
            self._started.put(None)
        except BaseException as error:
            self._started.put(error)
