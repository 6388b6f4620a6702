import pytest

import mocofast
from tests.support import tiny


@pytest.fixture
def untrained(images, tmp_path):
    """A run folder that is quick to load."""
    mocofast.pretrain(tiny(images, tmp_path / "untrained", {"train.stop_at_step": 0}))
    return tmp_path / "untrained"
