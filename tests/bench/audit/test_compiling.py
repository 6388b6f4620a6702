import json
import sys

import pytest

from tests.support import finish, start

pytestmark = pytest.mark.compiles


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    command = sys.executable, "-m", "tests.bench.audit.compile_in_threads"
    empty_cache = str(tmp_path_factory.mktemp("triton"))
    return json.loads(finish(start(*command, TRITON_CACHE_DIR=empty_cache))[0])


def test_no_two_threads_parse_at_once(found):
    assert len(found["at_once"]) > len(found["kernels"]) and set(found["at_once"]) == {1}


def test_the_loop_is_found_in_real_machine_code(found):
    """Each output takes a product, and a quarter of a load and of a store."""
    assert len(found["kernels"]) == 4
    for each in found["kernels"]:
        in_the_loop = each["loop_instructions"] / each["outputs_a_turn"]
        assert 1.5 < in_the_loop < 3 and in_the_loop < each["instructions_per_output"], each
