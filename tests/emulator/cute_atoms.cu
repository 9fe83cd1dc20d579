// Products in which CuTe decides which lane holds what, for the instructions that Triton does not emit.
// In each, c = a times the transpose of b, and all three are stored by rows.
#include "cute/tensor.hpp"

using namespace cute;

template <int ROWS, int COLUMNS, class T>
__device__ auto matrix(T* data) {
  return make_tensor(data, Shape<Int<ROWS>, Int<COLUMNS>>{}, LayoutRight{});
}

template <class Atom, class T, class Sum>
__device__ void warp_product(T* a, T* b, Sum* c) {
  auto mma = make_tiled_mma(Atom{});
  auto lane = mma.get_slice(threadIdx.x);
  auto left = lane.partition_fragment_A(matrix<32, 32>(a));
  auto right = lane.partition_fragment_B(matrix<16, 32>(b));
  auto sums = lane.partition_fragment_C(matrix<32, 16>(c));
  copy(lane.partition_A(matrix<32, 32>(a)), left);
  copy(lane.partition_B(matrix<16, 32>(b)), right);
  clear(sums);
  gemm(mma, left, right, sums);
  copy(sums, lane.partition_C(matrix<32, 16>(c)));
}

// Turing's shape, fed by the narrow forms of ldmatrix.
template <class LoadA, class LoadB, class Order>
__device__ void turing_product(half_t* a, half_t* b, float* c) {
  __shared__ __align__(16) half_t storage[48 * 32];
  auto near_a = make_tensor(make_smem_ptr(storage), Shape<_32, _32>{}, Order{});
  auto near_b = make_tensor(make_smem_ptr(storage + 32 * 32), Shape<_16, _32>{}, Order{});
  for (int n = threadIdx.x; n < 32 * 32; n += 32) near_a(n) = matrix<32, 32>(a)(n);
  for (int n = threadIdx.x; n < 16 * 32; n += 32) near_b(n) = matrix<16, 32>(b)(n);
  __syncwarp();
  auto mma = make_tiled_mma(SM75_16x8x8_F32F16F16F32_TN{});
  auto lane = mma.get_slice(threadIdx.x);
  auto left = lane.partition_fragment_A(near_a);
  auto right = lane.partition_fragment_B(near_b);
  auto sums = lane.partition_fragment_C(matrix<32, 16>(c));
  auto load_a = make_tiled_copy_A(Copy_Atom<LoadA, half_t>{}, mma);
  auto load_b = make_tiled_copy_B(Copy_Atom<LoadB, half_t>{}, mma);
  copy(load_a, load_a.get_slice(threadIdx.x).partition_S(near_a), load_a.get_slice(threadIdx.x).retile_D(left));
  copy(load_b, load_b.get_slice(threadIdx.x).partition_S(near_b), load_b.get_slice(threadIdx.x).retile_D(right));
  clear(sums);
  gemm(mma, left, right, sums);
  copy(sums, lane.partition_C(matrix<32, 16>(c)));
}

template <GMMA::Major MAJOR, class Tile>
__device__ void warpgroup_product(half_t* a, half_t* b, float* c) {
  __shared__ __align__(1024) half_t storage[96 * 32];
  auto near_a = make_tensor(make_smem_ptr(storage), tile_to_shape(Tile{}, Shape<_64, _32>{}));
  auto near_b = make_tensor(make_smem_ptr(storage + 64 * 32), tile_to_shape(Tile{}, Shape<_32, _32>{}));
  for (int n = threadIdx.x; n < 64 * 32; n += 128) near_a(n) = matrix<64, 32>(a)(n);
  for (int n = threadIdx.x; n < 32 * 32; n += 128) near_b(n) = matrix<32, 32>(b)(n);
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  auto mma = make_tiled_mma(SM90_64x32x16_F32F16F16_SS<MAJOR, MAJOR>{});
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

#define KERNEL(name, T, Sum, ...) \
  extern "C" __global__ void name(T* a, T* b, Sum* c) { __VA_ARGS__(a, b, c); }

KERNEL(turing, half_t, float, turing_product<SM75_U32x2_LDSM_N, SM75_U32x1_LDSM_N, LayoutRight>)
KERNEL(turing_transposed, half_t, float, turing_product<SM75_U16x4_LDSM_T, SM75_U16x2_LDSM_T, LayoutLeft>)
KERNEL(bf16_k8, bfloat16_t, float, warp_product<SM80_16x8x8_F32BF16BF16F32_TN>)
KERNEL(tf32_k4, tfloat32_t, float, warp_product<SM80_16x8x4_F32TF32TF32F32_TN>)
KERNEL(f16_sums, half_t, half_t, warp_product<SM80_16x8x16_F16F16F16F16_TN>)
KERNEL(wgmma_k_plain, half_t, float, warpgroup_product<GMMA::Major::K, GMMA::Layout_K_INTER_Atom<half_t>>)
KERNEL(wgmma_mn_plain, half_t, float, warpgroup_product<GMMA::Major::MN, GMMA::Layout_MN_INTER_Atom<half_t>>)
KERNEL(wgmma_mn_32, half_t, float, warpgroup_product<GMMA::Major::MN, GMMA::Layout_MN_SW32_Atom<half_t>>)
