"""How many instructions a thread runs for each output, from a kernel's machine code.

A kernel makes a tile of outputs in each turn of its main loop. If no loop stores anything, the
whole body is that one turn. A reduction has next to no outputs, so its inputs count instead.

A launch's sizes tell how often the main loop turns, and its FLOPs how often the loops of matrix
products inside it do. So a kernel gains nothing by moving instructions into such a loop, or out
of the main one. Any other loop counts once, and so do both sides of a branch.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128}


class Work(NamedTuple):
    """The size of one launch."""

    programs: int
    flops: int
    elements: tuple[int, ...]  # Of each argument that is not a constant. A scalar has none.


class _Instruction(NamedTuple):
    address: int
    name: str  # With its flags, such as STG.E.128.
    target: int | None  # Of a branch.


class _Tile(NamedTuple):
    elements: int
    argument: int | None  # The number of the argument that it lies in.


@dataclass(frozen=True)
class InstructionCount:
    """Of one thread, with each instruction in the machine code counted once."""

    outside: int  # Before and after the main loop.
    loop: int
    inner: int  # Those of `loop` that are in inner loops of matrix products.
    loop_flops: float
    inner_flops: float
    threads: int
    tile: _Tile
    tiles_a_turn: int

    @property
    def outputs_a_turn(self) -> float:
        return self.tiles_a_turn * self.tile.elements / self.threads

    def per_output(self, launches: Sequence[Work]) -> float:
        instructions = sum(work.programs * self._run(work) for work in launches)
        return instructions * self.threads / self.outputs(launches)

    def outputs(self, launches: Sequence[Work]) -> float:
        return sum(work.programs * self._tiles(work) for work in launches) * self.tile.elements

    def _tiles(self, work: Work) -> float:
        """Of one program."""
        if self.outside and self.loop_flops and not self.inner:  # It may store only some of them.
            turns = work.flops / (work.programs * self.threads * self.loop_flops)
            return turns * self.tiles_a_turn
        if self.tile.argument is None:
            return 1
        return max(1, work.elements[self.tile.argument] / (work.programs * self.tile.elements))

    def _run(self, work: Work) -> float:
        """What one thread runs. With no main loop, any further tiles have code of their own."""
        turns = inner_turns = self._tiles(work) / self.tiles_a_turn if self.outside else 1
        if self.inner:
            flops = work.flops / (work.programs * self.threads)
            left = flops - turns * (self.loop_flops - self.inner_flops)
            inner_turns = max(turns, left / self.inner_flops)
        return self.outside + turns * (self.loop - self.inner) + inner_turns * self.inner


def count_instructions(sass: str, ttir: str, threads: int) -> InstructionCount:
    """`sass` is the machine code, and `ttir` Triton's own form, which has the tiles' shapes."""
    body = _body(sass)
    loops = _loops(body)
    tile, access = _largest_tile(ttir, "store"), "STG"
    if tile.elements < threads:
        tile, access = _largest_tile(ttir, "load"), "LDG"
    accessing = [loop for loop in loops if any(each.name.startswith(access) for each in loop)]
    main = max(accessing, key=len, default=body)
    products = [loop for loop in loops if loop < main and _flops(loop)]
    # A loop of products may lie in another loop. The innermost one turns most often.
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
    """Up to the last exit. What follows is padding, and rare paths that jump back as loops do."""
    found = []
    for address, name, operands in re.findall(r"/\*(\w+)\*/ +(?:@\S+ +)?([\w.]+)([^;]*);", sass):
        target = int(operands.rpartition("0x")[2], 16) if name.split(".")[0] == "BRA" else None
        found.append(_Instruction(int(address, 16), name, target))
    end = max(each.address for each in found if each.name == "EXIT")
    return frozenset(each for each in found if each.address <= end)


def _loops(body: frozenset[_Instruction]) -> list[frozenset[_Instruction]]:
    """A loop runs from a backward branch's target to that branch."""
    return [
        frozenset(each for each in body if branch.target <= each.address <= branch.address)
        for branch in sorted(body)
        if branch.target is not None and branch.target <= branch.address
    ]


def _unrolling(loop: frozenset[_Instruction], ttir: str, threads: int) -> int:
    """How many copies of a short loop's body the compiler has joined, going by their stores."""
    stored = sum(access_bits(each.name) for each in loop if each.name.startswith("STG"))
    # A thread may store 128 bits even of a tile that is too small for all threads to share.
    of_one_copy = sum(
        max(128, _elements(shape) * int(bits) // threads)
        for shape, bits in re.findall(r"tt\.store .* : (?:tensor<([\dx]+))?!tt\.ptr<\D+(\d+)", ttir)
    )
    return max(1, stored // of_one_copy)


def access_bits(instruction: str) -> int:
    """How much a load or a store moves for each thread."""
    return next((_BITS[flag] for flag in instruction.split(".") if flag in _BITS), 32)


def _elements(shape: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", shape)))


def _flops(instructions: frozenset[_Instruction]) -> float:
    """A thread's share. From sm_100 on, an instruction's name does not give its shape."""
    total = 0.0
    for each in instructions:
        passes = 3 if "TF32" in each.name else 1  # Our fp32 products take three.
        if shape := re.match(r"HGMMA\.(\d+)x(\d+)x(\d+)|HMMA\.(16)(8)(\d+)", each.name):
            threads = 128 if each.name.startswith("HGMMA") else 32
            total += 2 * math.prod(map(int, filter(None, shape.groups()))) / (threads * passes)
    return total


def _largest_tile(ttir: str, access: str) -> _Tile:
    """Of those in a loop, if there are any. A kernel's own statements are indented by four."""
    accesses = re.findall(rf"^( *).*?tt\.{access} (%\w+).* : tensor<([\dx]+)!", ttir, re.MULTILINE)
    tiles = [(len(indent) > 4, _elements(shape), name) for indent, name, shape in accesses]
    largest = max((elements for _, elements, _ in tiles), default=1)
    # A branch is indented too, but holds only a vector's small store.
    wide = [tile for tile in tiles if 4 * tile[1] >= largest]
    _, elements, name = max(wide, key=lambda tile: tile[:2], default=(False, 1, ""))
    # Pointers are always the first operand of whatever offsets, broadcasts or carries them.
    made_from = dict(re.findall(r"(%\w+) = (?:tt\.\w+ )?(%\w+)", ttir))
    while name in made_from:
        name = made_from.pop(name)
    signature = next(line for line in ttir.splitlines() if "tt.func public" in line)
    arguments = re.findall(r"(%\w+): ", signature)
    return _Tile(elements, arguments.index(name) if name in arguments else None)
