"""Each fault point, tripped by a kill, a full disk and an I/O error. RTDW_TEST_FAULTS=all tries them all."""

import os
import random
import re

import pytest

from tests.fault_points.scenes import ALL_SCENES, SCENES
from tests.toolkit import ROOT

IS_THOROUGH = os.environ.get("RTDW_TEST_FAULTS") == "all"
SEED = os.environ.get("RTDW_TEST_SEED", "1")
WORDS = {"kill": "", "full": "disk is full|No space left", "io": "Input/output error"}
# Most scenes pass these, and the first scenes trip them in every way.
COMMON = ("warehouse.folder.", "warehouse.locks.", "loading.commit.commit:", "loading.sources.")


def trip(trial, point, passage, how):
    result = trial.run(f"export RTDW_FAULT='{point}@{passage}={how}';")
    if trial.passages()[point] < passage:  # a pipe's data may come in fewer pieces this time
        assert passage > 1 and not result.returncode, result
    elif how == "kill":
        # 75 is from a loader whose sender has died, and --verify tells of a loader of its own.
        assert result.returncode in (137, -9, 75) or "could not be staged" in result.stderr, result
    elif not point.startswith("targets.file."):  # which dispatch tries again by itself
        assert result.returncode in (1, 75) and re.search(WORDS[how], result.stderr), result
    trial.assert_recovers(result)


def choose_faults(name, points):
    rng = random.Random(SEED + name)
    every = [(point, n + 1, how) for point, count in points.items() for n in range(count) for how in WORDS]
    if name in SCENES:
        return every if IS_THOROUGH else [rng.choice(every)]
    return [
        (point, rng.randint(1, count), how)
        for point, count in points.items()
        for how in (rng.sample(list(WORDS), 1) if point.startswith(COMMON) else WORDS)
    ]


@pytest.mark.timeout(3600 if IS_THOROUGH else 300)
@pytest.mark.parametrize("name", ALL_SCENES if IS_THOROUGH else SCENES)
def test_a_fault_loses_nothing(name, trial, subtests):
    for point, passage, how in choose_faults(name, trial.points):
        with subtests.test(f"{point}@{passage}={how}"):
            trip(trial, point, passage, how)


def test_every_fsync_and_rename_is_behind_a_fault_point():
    calls = re.compile(
        r"os\.(f?sync|fdatasync|rename|replace|link)\b|\.hardlink_to\(|\b(?<!durable)\.rename\("
    )
    found = [path for path in (ROOT / "rtdw_cli").rglob("*.py") if calls.search(path.read_text())]
    assert found == [ROOT / "rtdw_cli" / "durable.py"]
