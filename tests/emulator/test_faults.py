"""Each check refuses a kernel that breaks its rule, and passes the same kernel when it is mended."""

from contextlib import nullcontext

import numpy as np
import pytest

from convgen.emulator import Machine, launch
from convgen.errors import KernelFault
from tests.emulator.support import cuda, ptx, upload

COPY = """
__device__ void copy(int* to, const int* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;"
               :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from) : "memory");
}
template <int N> __device__ void wait() { asm volatile("cp.async.wait_group %0;" :: "n"(N) : "memory"); }
__device__ void named(int id, int n) { asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(n) : "memory"); }
__device__ void arrive(int id, int n) { asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(n) : "memory"); }
"""


def run(body, grid=2, block=64, n=0):
    """`x` holds 0 to 127, `y` holds 128 zeros, `s` is shared, and the compiler does not know `n`."""
    x, y = np.arange(128, dtype=np.int32), np.zeros(128, np.int32)
    code = cuda("int* x, int* y, int n", f"__shared__ int s[128]; {body}", preamble=COPY)
    launch(code, "k", grid, block, [x, y, np.int32(n)])
    return y


@pytest.mark.parametrize(
    ("body", "good", "bad", "message"),
    [
        ("y[i] = x[i + n];", 0, 1, "4 bytes at offset 512 is out of bounds"),
        ("y[i + n] = 1;", 0, -1, "offset -4 is out of bounds"),
        ("y[i] = *(int*)((char*)x + n);", 4, 2, "misaligned"),
        ("y[i] = *(int*)((size_t)x * n);", 1, 0, "0x0 is out of bounds"),
        ("s[t + n] = i; __syncthreads(); y[i] = s[64];", 64, 65, "offset 512 of shared memory is outside"),
        ("s[t] = i; __syncthreads(); y[i] = *(int*)((char*)s + n);", 4, 6, "shared memory is misaligned"),
        ("int a[9]; for (int j = 0; j < 9; ++j) a[j] = x[j]; y[i] = a[n];", 8, 90, "local memory"),
        ("s[t * n] = i; __syncthreads(); y[i] = s[0];", 1, 0, "two threads write different values"),
        ("y[i * n] = i;", 1, 0, "two threads write different values"),
        ("if (n && i == 70) __trap();", 0, 1, r"block \(1, 0, 0\), thread \(6, 0, 0\).*trapped"),
        ("named(1 + t / 32 * n, 64);", 0, 1, "deadlock.*waits at `bar.sync`"),
        ("x[t + 64] = 1; __syncthreads(); y[i] = __ldg(x + n);", 0, 64, "non-coherent load"),
        ("named(1, n);", 64, 32, "more threads arrive"),
        ("named(1, n);", 64, 48, "whole warps"),
        ("y[i] = __shfl_sync(n, t, 0);", -1, 1, "not in its own member mask"),
        ('if (n) printf("%d", t);', 0, 1, "calls are not supported"),
    ],
)
def test_a_broken_rule_is_named(body, good, bad, message):
    run(body, n=good)
    with pytest.raises(KernelFault, match=message):
        run(body, n=bad)


SPLIT_SUM = """x[i] = 1; if (n != 1) __threadfence(); if (n != 2) __syncthreads();
if (t == 0) s[0] = atomicAdd(y + 127, 1) == gridDim.x - 1;
__syncthreads();
if (s[0]) { if (n != 3) __threadfence(); y[t] = __ldcg(x + t) + __ldcg(x + 64 + t); x[t] = 0; }"""


@pytest.mark.parametrize(
    ("body", "n", "message"),
    [
        (
            "s[t] = i; if (!n) __syncthreads(); y[i] = s[t ^ 32];",
            1,
            "shared memory: this read meets the write",
        ),
        (
            "y[i] = s[t ^ 32]; if (!n) __syncthreads(); s[t] = i;",
            1,
            "shared memory: this write meets the read",
        ),
        ("s[t] = i; if (!n) __syncwarp(); y[i] = s[t ^ 1];", 1, "shared memory: this read meets the write"),
        ("s[t] = i; __syncwarp(); if (!n) __syncthreads(); y[i] = s[t ^ 32];", 1, "race in shared"),
        ("((char*)s)[t] = i; if (!n) __syncthreads(); y[i] = s[15];", 1, "race in shared"),
        ("s[t] = i; if (!(n && blockIdx.x)) __syncthreads(); y[i] = s[t ^ 32];", 1, r"block \(1.*race"),
        ("s[t] = 0; if (!n) __syncthreads(); y[i] = atomicAdd(s, 1);", 1, "atomic operation meets"),
        (
            "if (t < 32) { s[t] = i; arrive(1, 64); } else { if (!n) named(1, 64); y[i] = s[t - 32]; }",
            1,
            "race",
        ),
        ("copy(s + t, x + i); if (!n) wait<0>(); y[i] = s[t];", 1, "cp.async.*has not seen finish"),
        (
            "copy(s + t, x + i); if (!n) wait<0>(); __syncthreads(); y[i] = s[t ^ 32];",
            1,
            "has not seen finish",
        ),
        ("copy(s + t, x + i); wait<0>(); if (!n) __syncwarp(); y[i] = s[t ^ 1];", 1, "has not seen finish"),
        ("copy(s + t, x); copy(s + 64 + t, x); wait<1>(); y[i] = s[t + 64 * n];", 1, "has not seen finish"),
        ("x[i] = 1; if (!n) __syncthreads(); y[i] = x[i ^ 32];", 1, "global memory: this read meets a write"),
        ("y[i] = x[i ^ 1]; if (!n) __syncwarp(); x[i] = 1;", 1, "global memory: this write meets a read"),
        ("x[i] = 1; __syncthreads(); y[i] = x[i ^ 64 * n];", 1, "by another block"),
        ("y[i] = 1; __syncthreads(); ((char*)y)[4 * (i ^ 64 * n)] = 2;", 1, "by another block"),
        (SPLIT_SUM, 1, "by another block"),
        (SPLIT_SUM, 2, "race in global memory"),
        (SPLIT_SUM, 3, "by another block"),
    ],
)
def test_a_missing_synchronisation_is_a_race(body, n, message):
    run(body)
    with pytest.raises(KernelFault, match=message):
        run(body, n=n)


def test_blocks_that_run_far_apart_in_time_are_ordered_only_by_fences():
    body = """if (t == 0) { x[blockIdx.x] = 1; if (!n) __threadfence();
      if (atomicAdd(y, 1) == gridDim.x - 1) {
        __threadfence(); for (int b = 0; b < 40; ++b) y[1] += x[b]; } }"""
    assert run(body, grid=40, block=1024)[1] == 40
    with pytest.raises(KernelFault, match="by another block"):
        run(body, grid=40, block=1024, n=1)


def test_warps_of_one_block_can_be_ordered_by_fences_too():
    body = """if (t % 32 == 0) { x[t] = 1; if (!n) __threadfence();
      if (atomicAdd(y, 1) == 1) { __threadfence(); y[1] = x[0] + x[32]; } }"""
    assert run(body, grid=1)[1] == 2
    with pytest.raises(KernelFault, match="race in global memory"):
        run(body, grid=1, n=1)


def test_barriers_do_not_wait_for_threads_that_exited():
    y = run("if (t >= 40 + blockIdx.x) return; s[t] = t; __syncthreads(); y[i] = s[39 - t % 40];")
    assert y[:41].tolist() == [*range(39, -1, -1), 0]


def test_a_warp_may_meet_from_two_places():
    halves = """if (t % 2) { s[t] = 1; __syncwarp(); y[i] = s[t - 1]; }
    else { s[t] = 2; __syncwarp(); x[i] = s[t + 1]; }"""
    assert run(halves).tolist() == [0, 2] * 64


def test_unwritten_shared_memory_is_nan():
    y = np.zeros(1, np.float32)
    launch(cuda("float* y", "extern __shared__ float s[]; *y = s[3];"), "k", 1, 1, [y], 16)
    assert np.isnan(y).all()


def test_reading_what_nothing_wrote_is_a_fault():
    machine, code = Machine(), cuda("const int2* x, int2* y", "y[i] = x[i];")
    x, y = machine.allocate(64), machine.allocate(64)
    params = [np.uint64(address).tobytes() for address in (x, y)]
    machine.write(x, bytes(60))
    machine.launch(code, "k", 1, 7, params)
    with pytest.raises(KernelFault, match=r"thread \(7, 0, 0\).*nothing wrote, at offset 56"):
        machine.launch(code, "k", 1, 8, params)
    machine.launch(code, "k", 1, 7, params[::-1])
    machine.poison(y + 8, 8)
    with pytest.raises(KernelFault, match="nothing wrote, at offset 8"):
        machine.launch(code, "k", 1, 7, params[::-1])


@pytest.mark.parametrize(
    ("early", "message"), [(0, None), (1, "a read of a kernel's output"), (2, "a write")]
)
def test_an_overlapping_launch_may_only_read_constants_before_it_waits(early, message):
    body = """int sum = weights[i]; if (early == 1) sum += x[i]; if (early == 2) y[i] = 0;
    if (t == 0) asm volatile("griddepcontrol.wait;" ::: "memory");
    __syncthreads(); y[i] = sum + x[i];"""
    code = cuda("const int* weights, volatile int* x, volatile int* y, int early", body, "sm_90")
    machine = Machine()
    weights, x, y = (np.uint64(upload(machine, np.ones(64, np.int32))).tobytes() for _ in range(3))
    machine.launch(code, "k", 1, 64, [weights, y, x, np.int32(early).tobytes()])
    with pytest.raises(KernelFault, match=f"{message} precedes griddep") if message else nullcontext():
        machine.launch(code, "k", 1, 64, [weights, x, y, np.int32(early).tobytes()], overlaps=True)


def test_an_overlapping_launch_may_not_read_a_kernels_output_through_the_read_only_cache():
    body = 'asm volatile("griddepcontrol.wait;" ::: "memory"); y[i] = __ldg(x + i);'
    code, machine = cuda("const int* x, int* y", body, "sm_90"), Machine()
    x, y, z = (np.uint64(upload(machine, np.ones(64, np.int32))).tobytes() for _ in range(3))
    machine.launch(code, "k", 1, 64, [x, y], overlaps=True)
    machine.launch(code, "k", 1, 64, [y, z])
    machine.launch(code, "k", 1, 64, [y, x], overlaps=True)  # y's writer ended before the last launch began
    with pytest.raises(KernelFault, match="non-coherent load reads what the launch before"):
        machine.launch(code, "k", 1, 64, [z, y], overlaps=True)


def test_a_fault_names_the_line_in_the_kernel_that_called_the_helper():
    code = cuda("int* y", "y[0] = 1;\nset(y + 9);", preamble="__device__ void set(int* p) { *p = 2; }")
    with pytest.raises(
        KernelFault, match=r"kernel k, block .* at `st.global.\w+` \(source line 4, PTX line \d+\)"
    ):
        launch(code, "k", 1, 1, [np.zeros(1, np.int32)])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "tex.1d.v4.f32.s32 %r0, [%d0];",
            "`tex.1d.v4.f32.s32` .PTX line 7.: the instruction is not supported",
        ),
        ("add.fast.u32 %r0, %r0, 1;", "the modifier .fast is not supported"),
        ("add.u32 %r0, %d9, 1;", "%d9 is not declared"),
        ("add.u64 %r0, %r0, 1;", "%r0 does not suit"),
        ("bra nowhere;", "'nowhere' is not defined"),
        ("add.u32 %r0, %r0, 1", "cannot read"),
        ("again: bra again;", "endless"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r1];", "only part of a warp"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(body, message, monkeypatch):
    monkeypatch.setattr("convgen.emulator.scheduler.MAX_STEPS", 100)
    with pytest.raises(KernelFault, match=message):
        launch(ptx(body), "k", 1, 1, [np.zeros(1)])
