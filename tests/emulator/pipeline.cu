// A small warp-specialised product for Hopper, c = a times the transpose of b, with 64 by 16 tiles.
// `mistake` leaves out or spoils one step of its protocol.
enum Mistake {
  NONE, NO_START_BARRIER, NO_EMPTY_WAIT, NO_FULL_WAIT, TOO_FEW_BYTES, TOO_MANY_BYTES, NO_SLAB_WAIT,
  NO_SLAB_BARRIER, NO_PROXY_FENCE, NO_STORE_BARRIER, NO_LAST_STORE_WAIT, SPARE_LOAD, OVERWRITTEN_BARRIER,
  UNALIGNED_COORDINATE,
};
struct __align__(128) Map { char bytes[128]; };
constexpr int STAGES = 2, A_BYTES = 64 * 32, B_BYTES = 16 * 32;

#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

__device__ void wait(unsigned barrier, int parity) {
  for (int tries = 0, done = 0; !done; ++tries) {
    if (tries == 1000) __trap();
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  }
}

__device__ void load(unsigned to, const Map& map, int column, int row, unsigned barrier) {
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];",
      "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier));
}

__device__ unsigned long long describe(unsigned address) { return address / 16 | 16ull << 32 | 3ull << 62; }

extern "C" __global__ void __launch_bounds__(256, 1)
    pipeline(const __grid_constant__ Map a, const __grid_constant__ Map b, const __grid_constant__ Map c,
             int tiles, int steps, int mistake) {
  __shared__ __align__(1024) char operands[STAGES][A_BYTES + B_BYTES];
  __shared__ __align__(128) float slab[64][16];
  __shared__ long long barriers[2 * STAGES];
  const unsigned full = __cvta_generic_to_shared(barriers), empty = full + 8 * STAGES;
  const int t = threadIdx.x;
  if (t < STAGES) {
    PTX("mbarrier.init.shared.b64 [%0], 1;", "r"(full + 8 * t));
    PTX("mbarrier.init.shared.b64 [%0], 4;", "r"(empty + 8 * t));
    if (mistake == OVERWRITTEN_BARRIER) barriers[t] = 0;
  }
  if (mistake != NO_START_BARRIER) __syncthreads();

  int turn = 0;
  if (t >= 128) {
    PTX("setmaxnreg.dec.sync.aligned.u32 40;");
    if (t != 128) return;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const bool spare = mistake == SPARE_LOAD && tile + gridDim.x >= tiles;
      for (int step = 0; step < steps + spare; ++step, ++turn) {
        const unsigned stage = turn % STAGES, to = __cvta_generic_to_shared(operands[stage]);
        if (mistake != NO_EMPTY_WAIT) wait(empty + 8 * stage, turn / STAGES % 2 ^ 1);
        const int bytes = A_BYTES + B_BYTES * (1 - (mistake == TOO_FEW_BYTES) + (mistake == TOO_MANY_BYTES));
        PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(full + 8 * stage), "r"(bytes));
        load(to, a, 16 * step + (mistake == UNALIGNED_COORDINATE), 64 * tile, full + 8 * stage);
        load(to + A_BYTES, b, 16 * step, 0, full + 8 * stage);
      }
    }
    return;
  }

  auto release = [&](int turn) {
    if (t % 32 == 0) PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(empty + 8 * (turn % STAGES)));
  };
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    float d[8] = {};
    for (int step = 0; step < steps; ++step, ++turn) {
      const unsigned stage = turn % STAGES, from = __cvta_generic_to_shared(operands[stage]);
      if (mistake != NO_FULL_WAIT) wait(full + 8 * stage, turn / STAGES % 2);
      PTX("wgmma.fence.sync.aligned;");
      asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, "
                   "%8, %9, 1, 1, 1, 0, 0; wgmma.commit_group.sync.aligned;"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
                   : "l"(describe(from)), "l"(describe(from + A_BYTES)) : "memory");
      PTX("wgmma.wait_group.sync.aligned 1;");
      if (step) release(turn - 1);
    }
    PTX("wgmma.wait_group.sync.aligned 0;");
    if (t == 0 && mistake != NO_SLAB_WAIT) PTX("cp.async.bulk.wait_group.read 0;");
    if (mistake != NO_SLAB_BARRIER) PTX("bar.sync 1, 128;");
    for (int n = 0; n < 8; ++n) {
      asm volatile("" : "+f"(d[n]));
      slab[t / 32 * 16 + t % 32 / 4 + n / 2 % 2 * 8][n / 4 * 8 + t % 4 * 2 + n % 2] = d[n];
    }
    if (mistake != NO_PROXY_FENCE) PTX("fence.proxy.async;");
    if (mistake != NO_STORE_BARRIER) PTX("bar.sync 1, 128;");
    if (t == 0)
      PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, %1}], [%2]; cp.async.bulk.commit_group;",
          "l"(&c), "r"(64 * tile), "r"((unsigned)__cvta_generic_to_shared(slab)));
    release(turn - 1);
  }
  if (t == 0 && mistake != NO_LAST_STORE_WAIT) PTX("cp.async.bulk.wait_group.read 0;");
}
