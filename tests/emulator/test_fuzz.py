"""However PTX is mangled, it either runs or is refused with a KernelFault."""

import contextlib
import random
import re

import numpy as np
import pytest

from convgen.emulator import Machine, parameter_sizes
from convgen.errors import KernelFault
from tests.emulator.support import HEADER, REGISTERS, upload

SEED = f"""{HEADER}.const .align 4 .b8 table[8] = {{1, 0, 0, 0, 2}};
.global .f32 scale[2] = {{0f3F800000, 0.5}};
.extern .shared .align 1024 .b8 tile[];
.visible .entry k(.param .u64 .ptr .align 16 data, .param .align 64 .b8 map[128]) .maxntid 128, 1, 1
{{ {REGISTERS} .local .align 8 .b8 stack[16]; .shared .b64 landed;
.loc 1 7 2
ld.param.u64 %d0, [data]; mov.u32 %r0, %tid.x; mul.wide.u32 %d1, %r0, 16; add.s64 %d0, %d0, %d1;
ld.global.v4.b32 {{%r1, %r2, %r3, %r4}}, [%d0]; ld.const.u8 %h0, [table+4]; ld.global.f32 %r5, [scale];
mov.b32 {{%h1, _}}, %r1; cvt.f32.f16 %r6, %h1; fma.rn.f32 %r6, %r6, %r5, 0f40000000;
st.local.f32 [stack], %r6;
max.NaN.f32 %r6, %r6, %r5; cvt.rzi.s32.f32 %r8, %r6; cvt.rn.bf16x2.f32 %r9, %r6, %r5; div.s32 %r8, %r8, 3;
prmt.b32 %r9, %r9, %r8, 0x5410; bfe.s32 %r9, %r9, 2, 5; shr.u64 %d2, %d1, %r9; set.lt.u32.f16x2 %r9, %r1, %r2;
shfl.sync.bfly.b32 %r8|%p1, %r8, 1, 31, -1; elect.sync _|%p2, -1; setp.eq.and.u32 %p0, %r0, 0, !%p1;
redux.sync.min.s32 %r8, %r8, -1; vote.sync.ballot.b32 %r8, %p2, -1; setp.ne.u32 %p0, %r0, 0;
mov.u32 %r7, tile; mad.lo.s32 %r7, %r0, 16, %r7; cp.async.cg.shared.global [%r7], [%d0], 16, 16;
cp.async.wait_all; fence.proxy.async; @!%p0 mbarrier.init.shared.b64 [landed], 1; bar.sync 0;
ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {{%r1, %r2}}, [%r7];
mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {{%r3, %r4, %r5, %r6}}, {{%r1, %r2}}, {{%r1}},
{{0, 0, 0, 0}};
wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r3, %r4, %r5, %r6}}, 128, 128,
1, 1, 1, 0, 1; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bar.red.or.pred %p3, 1, %p0;
atom.global.add.f32 %r3, [%d0+4], %r3; membar.gl; selp.b32 %r8, 0, 1, %p0; bar.sync 2, 128;
ways: .branchtargets done, first; brx.idx %r8, ways;
first: mov.u64 %d3, map; cvta.param.u64 %d3, %d3; mbarrier.arrive.expect_tx.shared.b64 _, [landed], 16;
cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%d3, {{4}}], [landed];
{{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [landed], 0; @!p bra.uni again; }}
done: ret; }}
"""
TOKENS = re.findall(r"[\w%:]+|\s+|.", SEED)
ODD = [
    "99999999999",
    "-1",
    "0",
    "1.5",
    "9" * 30,
    "b128",
    "f64",
    "s8",
    "pred",
    "v8",
    '"',
    "/*",
    "é",
    "٣",
    "\0",
]
WORDS = [token for token in TOKENS if token[0].isalnum() or token[0] == "%"]


def mangle(seed):
    rng, tokens = random.Random(seed), list(TOKENS)
    for _ in range(rng.choice((1, 1, 2))):
        place = rng.choice([n for n, token in enumerate(tokens) if token.strip()])
        kin = [word for word in WORDS if word[0] == tokens[place][0]] or TOKENS
        tokens[place] = rng.choice(rng.choice(([""], TOKENS, WORDS, ODD, kin, kin)))
    return "".join(tokens)


def run(text):
    machine = Machine()
    data = upload(machine, np.arange(512, dtype=np.float32))
    values = [np.uint64(data).tobytes(), machine.encode_tiled(7, data, [512], [], [4], [1], 0, 0, 0, 0)]
    return machine.launch(text, "k", 1, 128, values[: len(parameter_sizes(text, "k"))], 2048)


def test_the_seed_runs_to_its_end():
    assert run(SEED).count("mbarrier.try_wait") == 1


@pytest.mark.parametrize(
    "seeds", [range(600), pytest.param(range(600, 10_000), marks=pytest.mark.slow)], ids=str
)
def test_mangled_ptx_fails_only_by_name(seeds, monkeypatch):
    monkeypatch.setattr("convgen.emulator.scheduler.MAX_STEPS", 500)
    for seed in seeds:
        with contextlib.suppress(KernelFault):
            run(mangle(seed))
