"""Computing a kernel's occupancy: how many of its blocks one multiprocessor (SM) holds at once.

With a single block, an SM idles whenever that block waits at a barrier or for memory.
"""

from typing import NamedTuple


class Multiprocessor(NamedTuple):
    """The most shared memory, warps and blocks that one SM of an architecture can hold."""

    shared_kb: int
    warps: int
    blocks: int


MULTIPROCESSORS = {
    80: Multiprocessor(164, 64, 32),
    86: Multiprocessor(100, 48, 16),
    89: Multiprocessor(100, 48, 24),
    90: Multiprocessor(228, 64, 32),
    100: Multiprocessor(228, 64, 32),
    120: Multiprocessor(100, 48, 24),
}
# A warp's registers all lie in one quarter of the SM's 65,536.
_QUARTERS, _REGISTERS_A_QUARTER = 4, 16384
_REGISTER_UNIT, _SHARED_UNIT = 256, 128  # Registers and shared bytes come in these multiples.
_DRIVERS_SHARED_BYTES = 1024  # The driver reserves this much shared memory for each block.


def blocks_per_sm(arch: int, registers: int, shared_bytes: int, warps: int) -> int:
    """Return how many blocks of a kernel fit on one multiprocessor of the architecture `arch`.

    `registers` is per thread. `shared_bytes` and `warps` are per block.
    """
    sm = MULTIPROCESSORS[arch]
    of_a_warp = _round_up(32 * registers, _REGISTER_UNIT)
    by_registers = _QUARTERS * (_REGISTERS_A_QUARTER // of_a_warp) // warps
    by_shared = 1024 * sm.shared_kb // _round_up(shared_bytes + _DRIVERS_SHARED_BYTES, _SHARED_UNIT)
    return min(by_registers, by_shared, sm.warps // warps, sm.blocks)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
