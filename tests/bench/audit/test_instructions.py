"""Made-up machine code, for 128 threads that make a tile of 64 x 64: 32 outputs each."""

import pytest

from mocofast.bench.audit.instructions import Work, count_instructions

TTIR = """
tt.func public @kernel(%x_ptr: !tt.ptr<bf16>, %y_ptr: !tt.ptr<bf16>) {
  %0 = tt.splat %y_ptr : !tt.ptr<bf16> -> tensor<64x64x!tt.ptr<bf16>>
  %1 = tt.addptr %0, %at : tensor<64x64x!tt.ptr<bf16>>, tensor<64x64xi32>
  %2 = tt.splat %x_ptr : !tt.ptr<bf16> -> tensor<64x64x!tt.ptr<bf16>>
  %x = tt.load %2, %inside : tensor<64x64x!tt.ptr<bf16>>
  tt.store %3, %sums : tensor<64x!tt.ptr<f32>>
  tt.store %1, %y, %inside : tensor<64x64x!tt.ptr<bf16>>
"""
TILE, TILES, INNER = 64 * 64, 40, 64
PRODUCT = "HGMMA.64x64x16.F32.BF16 R24, gdesc[UR8], R24"  # Four of them cover INNER.


def count(*lines, ttir=TTIR):
    """A number stands for so many additions, `name:` is a label, and `BRA name` goes there."""
    code, labels = [], {}
    for line in lines:
        if isinstance(line, int):
            code += ["FADD R1, R2, R3"] * line
        elif line.endswith(":"):
            labels[line[:-1]] = hex(16 * len(code))
        else:
            code.append(f"@!P0 BRA {labels[line[4:]]}" if line.startswith("BRA") else line)
    sass = "\n".join(f"/*{16 * n:04x}*/   {text} ;  /* 0x00 */" for n, text in enumerate(code))
    return count_instructions(sass, ttir, threads=128)


def work(programs, inner=INNER):
    return Work(programs, 2 * TILES * TILE * inner, (7 * TILES * TILE, TILES * TILE))


def test_with_no_loop_over_the_outputs_the_whole_body_counts():
    found = count(100, "k:", 8, PRODUCT, "BRA k", 48, "STG.E.128", "EXIT", "end:", "BRA end", "NOP")
    assert (found.loop, found.outputs_a_turn) == (160, 32)
    assert found.per_output([work(TILES)]) == (150 + 4 * 10) / 32
    assert found.per_output([work(TILES), work(TILES, 3 * INNER)]) == (150 + 8 * 10) / 32


@pytest.mark.parametrize(
    ("products", "loop"), [(("k:", 8, PRODUCT, "BRA k"), 60), ((9, PRODUCT) * 4, 90)]
)
def test_a_loop_over_the_outputs_shares_out_its_set_up_and_an_inner_loop_hides_nothing(
    products, loop
):
    found = count(99, "rows:", *products, 48, "STG.E.128", "BRA rows", "EXIT")
    assert found.loop == loop
    assert found.per_output([work(TILES)]) == (100 + 90) / 32
    assert found.per_output([work(TILES // 10)]) == (100 / 10 + 90) / 32


def test_a_loop_that_stores_only_some_of_its_tiles_turns_as_often_as_its_flops_say():
    found = count(99, "rows:", *(9, PRODUCT) * 4, 48, "STG.E.128", "BRA rows", "EXIT")
    a_quarter_stored = work(TILES // 10)._replace(elements=(0, TILES * TILE // 4))
    assert found.outputs([a_quarter_stored]) == TILES * TILE
    assert found.per_output([a_quarter_stored]) == (100 / 10 + 90) / 32


def test_an_unrolled_loop_counts_all_its_outputs():
    two_tiles = (45, *["STG.E.128"] * 5) * 2
    wholly, partly = count(99, *two_tiles, "EXIT"), count(99, "a:", *two_tiles, "BRA a", "EXIT")
    assert wholly.per_output([work(TILES // 2)]) == (100 / 2 + 50) / 32
    assert partly.per_output([work(TILES // 10)]) == (100 / 10 + 101 / 2) / 32


def test_a_rare_path_that_jumps_back_is_no_loop():
    found = count(30, "back:", "STG.E.128", "EXIT", 5, "BRA back")
    assert found.per_output([work(TILES)]) == 1


def test_a_reduction_is_counted_for_each_input():
    only_sums = TTIR[: TTIR.rindex("tt.store")]
    found = count("rows:", "LDG.E.128", 30, "BRA rows", 68, "STG.E", "EXIT", ttir=only_sums)
    assert found.per_output([work(TILES)]) == (70 / 7 + 32) / 32
