"""Faults from the kernel, which reach inside DuckDB, Arrow, SQLite and deltalake. `make soak` runs these."""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests.fault_points.scenes import SCENES
from tests.fault_points.test_tripping import IS_THOROUGH
from tests.toolkit import require

STRACE = "strace -f -y --seccomp-bpf"
_CALL = re.compile(r"^(\d+) +(\w+)\(\d+<([^>]*)>", re.MULTILINE)
# The other scenes write the same files as one of these, or only to a server.
NAMES = [
    *SCENES,
    *("trend", "kafka-capture", "s3", "mart-postgres", "verify", "events", "watch-to-file", "stage-stdin"),
    *("dispatch-stdin", "dispatch-spilled", "tail-spilled", "erase-copies", "retain", "drop-column"),
    "cache-add",
]
# deltalake's and librdkafka's threads wake each other by writes to no disk.
WAKING = ("publish", "s3", "kafka-capture")


def injections(trial, log):
    """For the first write and flush of each kind of file that the scene has. strace counts by the thread."""
    trial.run(status=0, under=f"{STRACE} -o {log} -e write,pwrite64,fdatasync")
    counts, firsts = Counter(), {}
    for thread, call, file in _CALL.findall(log.read_text()):
        counts[thread, call] += 1
        if (path := Path(file)).is_relative_to(trial.rtdw.folder):
            place = path.relative_to(trial.rtdw.folder).parts[:-1][:2]
            kind = call, re.sub(r"rtdw-scratch.*|=.*", "", "/".join(place)), path.suffix
            firsts.setdefault(kind, f"{call}:error=EIO:when={counts[thread, call]}")
    return ["fsync:error=EIO", *dict.fromkeys(firsts.values())]


def has_lost_a_flush(trace):
    """SQLite may let a checkpoint fail, or the flush of a folder. A commit has new writes to save."""
    is_written = {}
    for line in trace.splitlines():
        found = _CALL.match(line)
        thread, call, file = found.groups() if found else ("", "", "")
        if "INJECTED" in line and (
            call == "fsync" or (call == "fdatasync" and is_written.get((thread, file)))
        ):
            return True
        is_written[thread, file] = call == "pwrite64" and file.endswith("-wal")
    return False


@pytest.mark.skipif(not IS_THOROUGH, reason="slow: make soak runs it")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", NAMES)
def test_a_real_fault_loses_nothing(name, trial, tmp_path, subtests):
    require(shutil.which("strace"), "strace")
    log = tmp_path / "strace"
    # Neither bytecode nor the trace may take the fault that is meant for the command's own write.
    trial.rtdw.env |= {"PYTHONDONTWRITEBYTECODE": "1", "RTDW_FAULT_TRACE": ""}
    for injection in injections(trial, log):
        call = injection.partition(":")[0]
        if call == "write" and name in WAKING:
            continue
        with subtests.test(injection):
            result = trial.run(under=f"{STRACE} -o {log} -e {call},pwrite64 -e inject={injection}")
            if has_lost_a_flush(log.read_text()):
                assert result.returncode, "a failed flush was taken for success"
            is_silenced = re.search(r"write\(2[,<].*INJECTED", log.read_text())
            is_explained = re.search("Input/output error|I/O error|fsync failed", result.stderr)
            assert not result.returncode or is_explained or is_silenced, result
            trial.assert_recovers(result)
    with subtests.test("ulimit -f"):
        result = trial.run("ulimit -f 40;")
        assert not result.returncode or re.search("disk is (not )?full|too large", result.stderr), result
        trial.assert_recovers(result)
