"""Runs a shell line, and writes its seconds, CPU seconds and peak bytes to a file.

It is a process of its own, and a small one, because a child inherits its parent's peak memory.
"""

import os
import sys
import time

if __name__ == "__main__":
    record, line = sys.argv[1:]
    start = time.perf_counter()
    child = os.spawnlp(os.P_NOWAIT, "bash", "bash", "-e", "-o", "pipefail", "-c", line)
    _, status, usage = os.wait4(child, 0)
    seconds = time.perf_counter() - start
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    with open(record, "w") as file:  # noqa: PTH123
        print(seconds, usage.ru_utime + usage.ru_stime, peak, file=file)
    sys.exit(os.waitstatus_to_exitcode(status))
