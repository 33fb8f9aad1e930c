"""Each fault point, tripped by a kill, a full disk and an I/O error. RTDW_TEST_FAULTS=all tries them all."""

import os
import random
import re

import pytest

from tests.fault_points.scenes import SCENES
from tests.fault_points.trial import Trial
from tests.toolkit import ROOT

IS_THOROUGH = os.environ.get("RTDW_TEST_FAULTS") == "all"
SEED = os.environ.get("RTDW_TEST_SEED", "1")
WORDS = {"kill": "", "full": "disk is full|No space left", "io": "Input/output error"}


def trip(trial, point, passage, how):
    result = trial.run(f"export RTDW_FAULT='{point}@{passage}={how}';")
    if trial.passages()[point] < passage:  # a pipe's data may come in fewer pieces this time
        assert passage > 1 and not result.returncode, result
    elif how == "kill":
        assert result.returncode in (137, -9, 75), result  # 75 is from a loader whose sender has died
    elif not point.startswith("targets.file."):  # which dispatch tries again by itself
        assert result.returncode in (1, 75) and re.search(WORDS[how], result.stderr), result
    trial.assert_recovers(result)


@pytest.mark.timeout(3600 if IS_THOROUGH else 300)
@pytest.mark.parametrize("name", SCENES)
def test_a_fault_loses_nothing(name, tmp_path, subtests):
    trial = Trial(tmp_path, SCENES[name])
    faults = [
        (point, n + 1, how) for point, count in trial.points.items() for n in range(count) for how in WORDS
    ]
    for point, passage, how in faults if IS_THOROUGH else [random.Random(SEED + name).choice(faults)]:
        with subtests.test(f"{point}@{passage}={how}"):
            trip(trial, point, passage, how)


def test_every_fsync_and_rename_is_behind_a_fault_point():
    calls = re.compile(
        r"os\.(f?sync|fdatasync|rename|replace|link)\b|\.hardlink_to\(|\b(?<!durable)\.rename\("
    )
    found = [path for path in (ROOT / "rtdw_cli").rglob("*.py") if calls.search(path.read_text())]
    assert found == [ROOT / "rtdw_cli" / "durable.py"]
