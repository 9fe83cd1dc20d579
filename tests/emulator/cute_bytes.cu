// CUTLASS on bytes, for what Triton does not emit: unsigned operands beside signed ones, and saturating packs.
// In each product, c = a times the transpose of b, and all three are stored by rows.
#include "cute/tensor.hpp"
#include "cutlass/numeric_conversion.h"

using namespace cute;

template <int ROWS, int COLUMNS, class T>
__device__ auto matrix(T* data) {
  return make_tensor(data, Shape<Int<ROWS>, Int<COLUMNS>>{}, LayoutRight{});
}

template <class Atom, class A, class B>
__device__ void warp_product(A* a, B* b, int* c) {
  auto mma = make_tiled_mma(Atom{});
  auto lane = mma.get_slice(threadIdx.x);
  auto left = lane.partition_fragment_A(matrix<64, 64>(a));
  auto right = lane.partition_fragment_B(matrix<32, 64>(b));
  auto sums = lane.partition_fragment_C(matrix<64, 32>(c));
  copy(lane.partition_A(matrix<64, 64>(a)), left);
  copy(lane.partition_B(matrix<32, 64>(b)), right);
  clear(sums);
  gemm(mma, left, right, sums);
  copy(sums, lane.partition_C(matrix<64, 32>(c)));
}

template <class Atom, class A, class B>
__device__ void warpgroup_product(A* a, B* b, int* c) {
  __shared__ __align__(1024) A storage_a[64 * 64];
  __shared__ __align__(1024) B storage_b[32 * 64];
  auto near_a = make_tensor(make_smem_ptr(storage_a), tile_to_shape(GMMA::Layout_K_SW64_Atom<A>{}, Shape<_64, _64>{}));
  auto near_b = make_tensor(make_smem_ptr(storage_b), tile_to_shape(GMMA::Layout_K_SW64_Atom<B>{}, Shape<_32, _64>{}));
  for (int n = threadIdx.x; n < 64 * 64; n += 128) near_a(n) = matrix<64, 64>(a)(n);
  for (int n = threadIdx.x; n < 32 * 64; n += 128) near_b(n) = matrix<32, 64>(b)(n);
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  auto mma = make_tiled_mma(Atom{});
  auto lane = mma.get_slice(threadIdx.x);
  auto sums = lane.partition_fragment_C(matrix<64, 32>(c));
  clear(sums);
  warpgroup_fence_operand(sums);
  warpgroup_arrive();
  gemm(mma, lane.partition_fragment_A(near_a), lane.partition_fragment_B(near_b), sums);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  warpgroup_fence_operand(sums);
  copy(sums, lane.partition_C(matrix<64, 32>(c)));
}

#define KERNEL(name, A, B, ...) \
  extern "C" __global__ void name(A* a, B* b, int* c) { __VA_ARGS__(a, b, c); }

KERNEL(mma_u8_s8, uint8_t, int8_t, warp_product<SM80_16x8x32_S32U8S8S32_TN>)
KERNEL(mma_s8_u8, int8_t, uint8_t, warp_product<SM80_16x8x32_S32S8U8S32_TN>)
KERNEL(wgmma_u8_s8, uint8_t, int8_t, warpgroup_product<SM90_64x32x32_S32U8S8_SS_TN>)
KERNEL(wgmma_s8_u8, int8_t, uint8_t, warpgroup_product<SM90_64x32x32_S32S8U8_SS_TN>)

#define PACK(name, T) \
  extern "C" __global__ void name(cutlass::Array<int, 4>* x, cutlass::Array<T, 4>* y) { \
    y[threadIdx.x] = cutlass::NumericArrayConverter<T, int, 4>()(x[threadIdx.x]); \
  }

PACK(pack_s8, int8_t)
PACK(pack_u8, uint8_t)
