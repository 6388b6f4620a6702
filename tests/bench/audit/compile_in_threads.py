"""Compiles a small kernel on four threads, and prints as JSON how many were parsing at once."""

import ast
import json
import time

import torch
import triton
import triton.language as tl

from mocofast.bench.audit import machine_code
from mocofast.kernels.launch import Launch

BLOCK, PROGRAMS = 1024, 4


@triton.jit
def halve_kernel(x_ptr, y_ptr, turns, BLOCK: tl.constexpr):
    for turn in range(turns):
        at = (tl.program_id(0) * turns + turn) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y_ptr + at, tl.load(x_ptr + at) * 0.5)


def launch_of(warps):
    x = torch.empty(PROGRAMS * 10 * BLOCK, device="meta")
    return Launch(halve_kernel, (PROGRAMS,), (x, x, 10), {"BLOCK": BLOCK, "num_warps": warps}, 0)


if __name__ == "__main__":
    parsing, at_once, parse = [], [], ast.parse

    def slow_parse(*args, **kwargs):
        parsing.append(args)
        at_once.append(len(parsing))
        time.sleep(0.05)  # As a finalizer may, it lets the other threads run.
        parsing.pop()
        return parse(*args, **kwargs)

    ast.parse, machine_code.available_cores = slow_parse, lambda: 4
    variants = machine_code.variants_of(map(launch_of, (1, 2, 4, 8)))
    print(
        json.dumps({"kernels": machine_code.inspect_variants(variants, [90]), "at_once": at_once})
    )
