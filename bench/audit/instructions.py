"""Estimating from a kernel's machine code how many instructions a thread runs for each output.

A kernel produces a tile of outputs in each turn (iteration) of its main loop. If no loop stores
anything, the whole body counts as a single turn. A reduction has almost no outputs, so its inputs
are counted instead.

A launch's sizes give the number of turns of the main loop, and its FLOPs give the number of turns
of the matrix-product loops inside it. So a kernel cannot lower its count by moving instructions
into such a loop, or out of the main one. Any other loop counts once, and so does each side of a
branch.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128}


class Work(NamedTuple):
    """The size of one Triton kernel launch: its programs, its FLOPs and its arguments' sizes."""

    programs: int
    flops: int
    elements: tuple[int, ...]  # The element count of each non-constant argument, 0 for a scalar.


class _Instruction(NamedTuple):
    address: int
    name: str  # The opcode with its flags, such as STG.E.128.
    target: int | None  # The address that a branch jumps to. None for other instructions.


class _Tile(NamedTuple):
    """A block of elements that one Triton load or store accesses."""

    elements: int
    argument: int | None  # The position of the kernel argument that the tile lies in, if known.


@dataclass(frozen=True)
class InstructionCount:
    """The static instruction counts of one thread of a kernel, inside and outside its main loop.

    The fields count each instruction of the machine code once, however often it runs. The methods
    weight them by the loops' iterations in real launches.
    """

    outside: int  # The instructions before and after the main loop.
    loop: int  # The instructions in the main loop.
    inner: int  # The part of `loop` that lies in inner loops of matrix products.
    loop_flops: float  # One thread's FLOPs in the instructions that `loop` counts.
    inner_flops: float  # One thread's FLOPs in the instructions that `inner` counts.
    threads: int
    tile: _Tile
    tiles_a_turn: int  # Tiles per iteration of the main loop, above 1 if it was unrolled.

    @property
    def outputs_a_turn(self) -> float:
        """The number of output elements that one thread produces per iteration of the main loop."""
        return self.tiles_a_turn * self.tile.elements / self.threads

    def per_output(self, launches: Sequence[Work]) -> float:
        """Return the mean number of instructions run for each output element of the launches."""
        instructions = sum(work.programs * self._run(work) for work in launches)
        return instructions * self.threads / self.outputs(launches)

    def outputs(self, launches: Sequence[Work]) -> float:
        return sum(work.programs * self._tiles(work) for work in launches) * self.tile.elements

    def _tiles(self, work: Work) -> float:
        """Return how many tiles one Triton program processes in this launch."""
        # A main loop of matrix products may store only some of its tiles, so go by its FLOPs.
        if self.outside and self.loop_flops and not self.inner:
            turns = work.flops / (work.programs * self.threads * self.loop_flops)
            return turns * self.tiles_a_turn
        if self.tile.argument is None:
            return 1
        return max(1, work.elements[self.tile.argument] / (work.programs * self.tile.elements))

    def _run(self, work: Work) -> float:
        """Return how many instructions one thread executes in this launch.

        A kernel with no main loop runs its body once, since each of its tiles has its own code.
        """
        turns = inner_turns = self._tiles(work) / self.tiles_a_turn if self.outside else 1
        if self.inner:
            flops = work.flops / (work.programs * self.threads)
            left = flops - turns * (self.loop_flops - self.inner_flops)
            inner_turns = max(turns, left / self.inner_flops)
        return self.outside + turns * (self.loop - self.inner) + inner_turns * self.inner


def count_instructions(sass: str, ttir: str, threads: int) -> InstructionCount:
    """Find a compiled kernel's main loop, and count the instructions inside and outside it.

    `sass` is the machine code, and `ttir` is Triton's intermediate representation, which gives the
    tiles' shapes. `threads` is the number of threads in a block.
    """
    body = _body(sass)
    loops = _loops(body)
    tile, access = _largest_tile(ttir, "store"), "STG"
    if tile.elements < threads:
        tile, access = _largest_tile(ttir, "load"), "LDG"
    accessing = [loop for loop in loops if any(each.name.startswith(access) for each in loop)]
    main = max(accessing, key=len, default=body)
    products = [loop for loop in loops if loop < main and _flops(loop)]
    # A loop of matrix products may be nested in another. Keep the innermost, which runs most often.
    inner = frozenset().union(*(a for a in products if not any(b < a for b in products)))
    return InstructionCount(
        outside=len(body - main),
        loop=len(main),
        inner=len(inner),
        loop_flops=_flops(main),
        inner_flops=_flops(inner),
        threads=threads,
        tile=tile,
        tiles_a_turn=_unrolling(main, ttir, threads),
    )


def _body(sass: str) -> frozenset[_Instruction]:
    """Parse SASS machine code, and return its instructions up to the last EXIT.

    What follows that is padding, and rarely taken paths whose backward jumps would look like loops.
    """
    found = []
    for address, name, operands in re.findall(r"/\*(\w+)\*/ +(?:@\S+ +)?([\w.]+)([^;]*);", sass):
        target = int(operands.rpartition("0x")[2], 16) if name.split(".")[0] == "BRA" else None
        found.append(_Instruction(int(address, 16), name, target))
    end = max(each.address for each in found if each.name == "EXIT")
    return frozenset(each for each in found if each.address <= end)


def _loops(body: frozenset[_Instruction]) -> list[frozenset[_Instruction]]:
    """Return the instructions of each loop, from a backward branch's target up to that branch."""
    return [
        frozenset(each for each in body if branch.target <= each.address <= branch.address)
        for branch in sorted(body)
        if branch.target is not None and branch.target <= branch.address
    ]


def _unrolling(loop: frozenset[_Instruction], ttir: str, threads: int) -> int:
    """Return the factor by which the compiler has unrolled `loop`, or 1 if it has not.

    The factor is the bits that the machine code stores, over those of one iteration in Triton's IR.
    """
    stored = sum(access_bits(each.name) for each in loop if each.name.startswith("STG"))
    # A thread may store 128 bits even of a tile that is too small for all threads to share.
    of_one_copy = sum(
        max(128, _elements(shape) * int(bits) // threads)
        for shape, bits in re.findall(r"tt\.store .* : (?:tensor<([\dx]+))?!tt\.ptr<\D+(\d+)", ttir)
    )
    return max(1, stored // of_one_copy)


def access_bits(instruction: str) -> int:
    """Return how many bits a SASS load or store instruction moves for each thread."""
    return next((_BITS[flag] for flag in instruction.split(".") if flag in _BITS), 32)


def _elements(shape: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", shape)))


def _flops(instructions: frozenset[_Instruction]) -> float:
    """Return one thread's share of the FLOPs of the tensor-core instructions among these.

    The matrix instructions that are new in sm_100 count as 0, since their names give no shape.
    """
    total = 0.0
    for each in instructions:
        passes = 3 if "TF32" in each.name else 1  # Our fp32 products take three TF32 passes.
        if shape := re.match(r"HGMMA\.(\d+)x(\d+)x(\d+)|HMMA\.(16)(8)(\d+)", each.name):
            threads = 128 if each.name.startswith("HGMMA") else 32
            total += 2 * math.prod(map(int, filter(None, shape.groups()))) / (threads * passes)
    return total


def _largest_tile(ttir: str, access: str) -> _Tile:
    """Return the largest tile that a kernel loads or stores, preferring tiles inside a loop.

    `access` is "load" or "store". In the Triton IR `ttir`, the kernel's top-level statements are
    indented by four spaces, so a deeper indent marks a loop.
    """
    accesses = re.findall(rf"^( *).*?tt\.{access} (%\w+).* : tensor<([\dx]+)!", ttir, re.MULTILINE)
    tiles = [(len(indent) > 4, _elements(shape), name) for indent, name, shape in accesses]
    largest = max((elements for _, elements, _ in tiles), default=1)
    # Drop small tiles: a branch is indented like a loop, but stores only a small vector.
    wide = [tile for tile in tiles if 4 * tile[1] >= largest]
    _, elements, name = max(wide, key=lambda tile: tile[:2], default=(False, 1, ""))
    # Trace the pointer back to a kernel argument. A pointer is always the first operand of an
    # operation that offsets, broadcasts or carries it.
    made_from = dict(re.findall(r"(%\w+) = (?:tt\.\w+ )?(%\w+)", ttir))
    while name in made_from:
        name = made_from.pop(name)
    signature = next(line for line in ttir.splitlines() if "tt.func public" in line)
    arguments = re.findall(r"(%\w+): ", signature)
    return _Tile(elements, arguments.index(name) if name in arguments else None)
