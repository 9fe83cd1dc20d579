"""Ordinary CUDA, compiled by NVRTC, gives the answers that it would on a GPU."""

import math
import struct

import numpy as np
import pytest

from convgen.emulator import launch
from tests.emulator.support import cuda, ptx

FUNCTIONS = {
    "expf(x)": math.exp,
    "__expf(x)": math.exp,
    "expm1f(x)": math.expm1,
    "logf(fabsf(x))": lambda x: math.log(abs(x)),
    "log1pf(x * x)": lambda x: math.log1p(x * x),
    "tanhf(x)": math.tanh,
    "erff(x)": math.erf,
    "erfcf(x)": math.erfc,
    "sinf(x)": math.sin,
    "cosf(x * 1048576.0f)": lambda x: math.cos(x * 2**20),
    "powf(fabsf(x), 1.5f)": lambda x: abs(x) ** 1.5,
    "rsqrtf(fabsf(x))": lambda x: abs(x) ** -0.5,
    "atan2f(x, 2.0f)": lambda x: math.atan2(x, 2),
    "fmodf(x, 0.75f)": lambda x: math.fmod(x, 0.75),
    "roundf(x)": round,
    "__fdividef(1.0f, x)": lambda x: 1 / x,
    "exp(double(x))": math.exp,
    "log(double(x) * x)": lambda x: math.log(x * x),
}


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
def test_the_maths_library(arch):
    stores = "".join(f"y[{n} * 100 + i] = {call};" for n, call in enumerate(FUNCTIONS))
    code = cuda("const float* xs, float* y", f"const float x = xs[i]; {stores}", arch)
    x, y = (
        np.random.default_rng(0).uniform(-4, 4, 100).astype(np.float32),
        np.zeros((len(FUNCTIONS), 100), np.float32),
    )
    launch(code, "k", 2, 50, [x, y])
    np.testing.assert_allclose(y, [[f(value) for value in x.tolist()] for f in FUNCTIONS.values()], rtol=2e-6)


def test_loops_of_different_lengths_diverge_and_meet_again():
    body = """int steps = 0;
    for (long long n = i + 1; n != 1; ++steps) {
      if (n % 2) n = 3 * n + 1; else n /= 2;
      if (steps == 100) break;
    }
    out[i] = steps + __shfl_xor_sync(~0u, steps, 1) * 1000;"""

    def steps(n, taken=0):
        return taken if n == 1 or taken == 100 else steps(3 * n + 1 if n % 2 else n // 2, taken + 1)

    out = np.zeros(192, np.int32)
    counters = launch(cuda("int* out", body), "k", 3, 64, [out])
    assert out.tolist() == [steps(i + 1) + 1000 * steps((i ^ 1) + 1) for i in range(192)]
    assert counters.count("st.global") == 6


def test_three_dimensional_grids_and_ragged_blocks():
    body = """int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int n = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t;
    __shared__ int s[30]; s[n] = 100 * b + n; __syncthreads(); out[b * 30 + n] = s[29 - n];"""
    out = np.zeros((24, 30), np.int32)
    launch(cuda("int* out", body), "k", (2, 3, 4), (5, 3, 2), [out])
    assert np.array_equal(out, 100 * np.arange(24)[:, None] + np.arange(29, -1, -1))


def test_every_state_space():
    preamble = """__constant__ short primes[4] = {2, 3, -5, 7}; __device__ float halves[2] = {0.5f, 1.5f};
    struct Table { char tag; int values[4]; double scale; };"""
    body = """__shared__ float near[32]; near[t] = -t; __syncwarp();
    float mine[8]; for (int n = 0; n < 8; ++n) mine[(n + t) % 8] = n;
    const float* anywhere[] = {near + 31 - t, mine + t % 3, halves + t % 2};
    out[t] = *anywhere[t % 3] + primes[t % 4] * table.values[t / 8] * table.scale + table.tag;"""
    out = np.zeros(32, np.float32)
    code = cuda("float* out, const __grid_constant__ Table table", body, preamble=preamble)
    launch(code, "k", 1, 32, [out, struct.pack("b4id", 9, 10, 20, 30, 40, 2.0)])
    assert out.tolist() == [
        [t - 31, (t % 3 - t) % 8, t % 2 + 0.5][t % 3] + [2, 3, -5, 7][t % 4] * 20 * (t // 8 + 1) + 9
        for t in range(32)
    ]


def test_a_table_of_branches_and_labels_in_repeated_scopes():
    skip = "{ .reg .pred p; setp.eq.u32 p, %r0, 0; @p bra over; add.u32 %r1, %r1, 100; over: }"
    body = f"""mov.u32 %r0, %tid.x; table: .branchtargets a, b, a; brx.idx %r0, table;
    a: mov.u32 %r1, 1; bra end; b: mov.u32 %r1, 2; end: {skip} {skip}
    ld.param.u64 %d0, [data]; mad.wide.u32 %d0, %r0, 4, %d0; add.s64 %d0, %d0, 8; st.u32 [%d0+-8], %r1;"""
    out = np.zeros(3, np.int32)
    launch(ptx(body), "k", 1, 3, [out])
    assert out.tolist() == [1, 202, 201]


def test_wide_integers_carry():
    body = """ld.param.u64 %d0, [data]; ld.v4.u32 {%r0, %r1, %r2, %r3}, [%d0];
    add.cc.u32 %r0, %r0, 1; addc.cc.u32 %r1, %r1, 0; addc.u32 %r2, %r2, 0;
    sub.cc.u32 %r4, %r0, 1; subc.u32 %r3, %r3, 0; st.v4.u32 [%d0], {%r0, %r1, %r2, %r3};"""
    data = np.array([2**32 - 1, 2**32 - 1, 5, 5], np.uint32)
    launch(ptx(body), "k", 1, 1, [data])
    assert data.tolist() == [0, 0, 6, 4]


def test_warp_and_block_collectives():
    expected = {
        "__shfl_up_sync(~0u, t, 3, 8)": lambda t: t - 3 if t % 8 >= 3 else t,
        "__shfl_down_sync(~0u, t, 5, 16)": lambda t: t + 5 if t % 16 < 11 else t,
        "__shfl_sync(~0u, t, 6, 4)": lambda t: t // 4 * 4 + 2,
        "__ballot_sync(~0u, t % 16 == 1)": lambda t: 0x20002,
        "__any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t != 40)": lambda t: 1 if t >= 32 else 2,
        "__reduce_add_sync(~0u, t)": lambda t: sum(range(t // 32 * 32, t // 32 * 32 + 32)),
        "__reduce_min_sync(t % 2 ? 0xAAAAAAAA : 0x55555555, t)": lambda t: t // 32 * 32 + t % 2,
        "__match_any_sync(~0u, t / 4) >> t % 32 / 4 * 4": lambda t: 15,
        "t % 32 < 4 ? __shfl_xor_sync(15, t, 3) : -1": lambda t: t ^ 3 if t % 32 < 4 else -1,
        "__syncthreads_count(t % 3 == 0)": lambda t: 22,
        "!!__syncthreads_and(t < 63) + 2 * !!__syncthreads_or(t == 63)": lambda t: 2,
    }
    out = np.zeros((len(expected), 64), np.int32)
    launch(
        cuda("int* out", "".join(f"out[{n} * 64 + t] = {e};" for n, e in enumerate(expected))),
        "k",
        1,
        64,
        [out],
    )
    assert out.tolist() == [[model(t) for t in range(64)] for model in expected.values()]


def test_atomics_take_turns():
    body = """__shared__ unsigned count; if (t == 0) count = 0; __syncthreads();
    tickets[i] = atomicAdd(words, 1); atomicMax(words + 1, i); atomicInc(words + 2, 6);
    atomicCAS(words + 3, 0, 8); atomicAdd(sums + i % 2, 0.5f); atomicAdd(&count, t);
    __syncthreads(); if (t == 0) atomicAdd(words + 4, count);"""
    tickets, words, sums = np.zeros(192, np.uint32), np.zeros(5, np.uint32), np.zeros(2, np.float32)
    launch(cuda("unsigned* tickets, unsigned* words, float* sums", body), "k", 3, 64, [tickets, words, sums])
    assert sorted(tickets) == list(range(192))
    assert words.tolist() == [192, 191, 192 % 7, 8, 3 * sum(range(64))]
    assert sums.tolist() == [48, 48]


def test_a_short_copy_is_filled_with_zeros_and_reads_no_further():
    body = """__shared__ uint4 s[3];
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;"
                 :: "r"((unsigned)__cvta_generic_to_shared(s + t)), "l"(in + t),
                    "r"(t == 0 ? 16 : t == 1 ? 6 : 0) : "memory");
    out[t] = s[t];"""
    data, out = np.arange(1, 23, dtype=np.uint8), np.ones(48, np.uint8)
    launch(cuda("const uint4* in, uint4* out", body), "k", 1, 3, [data, out])
    assert out.tolist() == [*data, *[0] * 26]


def test_movmatrix_transposes():
    body = 'asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m[t]));'
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    launch(cuda("unsigned* m", body), "k", 1, 32, [matrix])
    assert np.array_equal(matrix, np.arange(64).reshape(8, 8).T)
