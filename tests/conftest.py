import pytest

from tests.toolkit import Toolkit


@pytest.fixture
def rtdw(tmp_path):
    toolkit = Toolkit(tmp_path)
    yield toolkit
    toolkit.stop_all()
