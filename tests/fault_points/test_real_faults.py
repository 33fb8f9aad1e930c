"""Faults from the kernel, which reach inside DuckDB, Arrow, SQLite and deltalake. `make soak` runs these."""

import re
import shutil

import pytest

from tests.fault_points.scenes import ALL_SCENES
from tests.fault_points.test_tripping import IS_THOROUGH
from tests.toolkit import require

# fdatasync is SQLite's. Of each thread's writes only one fails, since the message has to be written too.
INJECTIONS = (
    *(f"{call}:error=EIO" for call in ("fsync", "fdatasync", "pwrite64")),
    *(f"write:error=EIO:when={nth}" for nth in (1, 2, 3)),
)


@pytest.mark.skipif(not IS_THOROUGH, reason="slow: make soak runs it")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", ALL_SCENES)
def test_a_real_fault_loses_nothing(name, trial, tmp_path, subtests):
    require(shutil.which("strace"), "strace")
    log = tmp_path / "strace"
    # Neither bytecode nor the trace may take the fault that is meant for the command's own write.
    trial.rtdw.env |= {"PYTHONDONTWRITEBYTECODE": "1", "RTDW_FAULT_TRACE": ""}
    for injection in INJECTIONS:
        call = injection.partition(":")[0]
        if (name, call) == ("publish", "write"):  # deltalake's threads wake each other by writes to no disk
            continue
        with subtests.test(injection):
            result = trial.run(under=f"strace -f --seccomp-bpf -o {log} -e {call} -e inject={injection}")
            if "sync" in call and "INJECTED" in log.read_text():
                assert result.returncode, "a failed flush was taken for success"
            is_silenced = re.search(r"write\(2,.*INJECTED", log.read_text())
            is_explained = re.search("Input/output error|I/O error|fsync failed", result.stderr)
            assert not result.returncode or is_explained or is_silenced, result
            trial.assert_recovers(result)
    with subtests.test("ulimit -f"):
        result = trial.run("ulimit -f 40;")
        assert not result.returncode or re.search("disk is (not )?full|too large", result.stderr), result
        trial.assert_recovers(result)
