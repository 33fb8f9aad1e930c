"""rtdw-query, forked from a process that has made its imports.

Tests read their results some thousands of times, and starting Python is most of what that costs. Whatever a
test is about runs as the installed command; with RTDW_TEST_COLD=1, these readings do too.
"""

import atexit
import json
import os
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path

_one_at_a_time = threading.Lock()


def run(command, folder, env):
    with tempfile.TemporaryDirectory() as outputs, _one_at_a_time:
        print(json.dumps([command, str(folder), env, outputs]), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        return subprocess.CompletedProcess(command, status, *(Path(outputs, fd).read_bytes() for fd in "12"))


@cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(server.communicate)
    return server


def _serve():
    import rtdw_cli.commands.query
    import rtdw_cli.incremental.navigator.preparing
    import rtdw_cli.sql.output  # noqa: F401
    from rtdw_cli.commands.main import main

    for line in sys.stdin:
        sys.argv, folder, env, outputs = json.loads(line)
        if not (child := os.fork()):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for fd in (1, 2):
                os.dup2(os.open(f"{outputs}/{fd}", os.O_WRONLY | os.O_CREAT), fd)
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(env)
            main()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
