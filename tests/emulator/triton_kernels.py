"""Kernels for Triton to compile, so that the PTX comes from somebody else's reading of the manual."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def product(
    a,
    b,
    c,
    depth,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A_BY_ROWS: tl.constexpr,
    B_BY_ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
    RECTIFY: tl.constexpr,
):
    """c = a @ b through pointers, a block for each M rows. The depth need not be a multiple of K."""
    rows, columns, steps = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    height = tl.num_programs(0) * M
    total = tl.zeros((M, N), tl.int32 if a.dtype.element_ty.is_int() else tl.float32)
    for start in range(0, depth, K):
        k = start + steps
        left = rows[:, None] * depth + k[None, :] if A_BY_ROWS else rows[:, None] + k[None, :] * height
        right = k[:, None] * N + columns[None, :] if B_BY_ROWS else k[:, None] + columns[None, :] * depth
        x = tl.load(a + left, mask=k[None, :] < depth, other=0.0)
        y = tl.load(b + right, mask=k[:, None] < depth, other=0.0)
        if RECTIFY:  # arithmetic on A makes wgmma take it from registers
            x = tl.where(x > 0, x, tl.zeros_like(x))
        total = tl.dot(x, y, total, input_precision=PRECISION, out_dtype=total.dtype)
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(c.dtype.element_ty))


@triton.jit
def product_by_tma(
    a, b, c, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, B_BY_ROWS: tl.constexpr
):
    """c = a @ b through tensor maps, which clip all three at their edges."""
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, depth, K):
        y = b.load([k, column]) if B_BY_ROWS else b.load([column, k]).T
        total = tl.dot(a.load([row, k]), y, total)
    c.store([row, column], total.to(c.dtype))


@triton.jit
def convert(x, y, N: tl.constexpr):
    tl.store(y + tl.arange(0, N), tl.load(x + tl.arange(0, N)).to(y.dtype.element_ty))


@triton.jit
def softmax(x, y, width, N: tl.constexpr):
    columns = tl.arange(0, N)
    offsets = tl.program_id(0) * width + columns
    row = tl.load(x + offsets, mask=columns < width, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + offsets, weights / tl.sum(weights, 0), mask=columns < width)


@triton.jit
def sum_by_last_block(x, partial, counter, y, N: tl.constexpr):
    """Each block copies a row, and the last to finish adds them all up."""
    columns = tl.arange(0, N)
    offsets = tl.program_id(0) * N + columns
    tl.store(partial + offsets, tl.load(x + offsets))
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        total = tl.zeros((N,), tl.float32)
        for row in range(tl.num_programs(0)):
            total += tl.load(partial + row * N + columns)
        tl.store(y + columns, total)


@triton.jit
def add_to_earlier_launch(weights, x, y, N: tl.constexpr):
    """It fetches its weights while the launch before it may still be writing x."""
    offsets = tl.program_id(0) * N + tl.arange(0, N)
    early = tl.load(weights + offsets)
    gdc_wait()
    gdc_launch_dependents()
    tl.store(y + offsets, early + tl.load(x + offsets))
