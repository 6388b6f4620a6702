import pytest

from mocofast.bench.audit.occupancy import blocks_per_sm


@pytest.mark.parametrize(
    ("arch", "registers", "shared_bytes", "warps", "blocks"),
    [
        (90, 128, 0, 8, 2),
        (90, 129, 0, 8, 1),
        (90, 81, 0, 8, 2),  # As 88 registers.
        (90, 200, 0, 1, 8),  # Two warps in each quarter, though ten would fit the whole.
        (90, 32, 113 * 1024, 4, 2),
        (90, 32, 113 * 1024 + 1, 4, 1),  # The driver takes 1 KB for each block.
        (80, 32, 113 * 1024, 4, 1),
        (90, 32, 45_600, 4, 4),  # As 45,696 bytes.
        (90, 16, 0, 8, 8),
        (86, 16, 0, 8, 6),
        (90, 16, 0, 1, 32),
    ],
)
def test_the_scarcest_resource_decides(arch, registers, shared_bytes, warps, blocks):
    assert blocks_per_sm(arch, registers, shared_bytes, warps) == blocks
