import json
import sys

import pytest

from tests.kernels.compile_variants import SHARED_MEMORY
from tests.support import finish, start

pytestmark = pytest.mark.compiles


def test_other_shapes_do_not_spill_and_huge_ones_use_64_bit_offsets():
    found = json.loads(finish(start(sys.executable, "-m", "tests.kernels.compile_variants"))[0])
    streams = [each for each in found["losses"] if each["kernel"] == "info_nce_stream_kernel"]
    assert len(streams) == 7 * 3
    assert [each for each in found["losses"] if each["spill_bytes"]] == []
    assert all(each["matrix"] for each in streams)
    # The smallest shared memory of the cards since Ampere.
    assert max(each["shared_bytes"] for each in streams if each["arch"] == "sm_80") <= 99 * 1024
    assert len(found["small cards"]) == 4 * 2
    for each in found["losses"] + found["small cards"] + found["folds"] + found["bands"]:
        assert each["shared_bytes"] <= SHARED_MEMORY[each["arch"]] and not each["spill_bytes"], each

    passes = [each for each in found["huge"] if not each["kernel"].startswith("merge")]
    assert len({each["kernel"] for each in passes}) == 6
    assert all(each["offset_bits"] == [64] for each in passes)
