import pytest

from tests.fault_points.scenes import ALL_SCENES
from tests.fault_points.trial import Trial


@pytest.fixture
def trial(name, tmp_path):
    with Trial(tmp_path, ALL_SCENES[name]) as begun:
        yield begun
