// CUTLASS's warp-specialised convolution for Hopper, as a witness for im2col copies.
// Its own host code chooses the tensor maps' arguments, and the test's callbacks encode them.
// AXES, the number of spatial axes, comes from the command line.
#include <cstring>

#include "cute/tensor.hpp"
#include "cutlass/kernel_hardware_info.hpp"  // the next header needs it and does not include it

#include "cutlass/conv/collective/collective_builder.hpp"
#include "cutlass/conv/kernel/conv_universal.hpp"
#include "cutlass/epilogue/collective/collective_builder.hpp"

using Half = cutlass::half_t;
using Layouts = cute::tuple<cutlass::layout::TensorNWC, cutlass::layout::TensorNHWC, cutlass::layout::TensorNDHWC>;
using Layout = cute::tuple_element_t<AXES - 1, Layouts>;
using Tile = cute::Shape<cute::_64, cute::_64, cute::Shape<cute::_64>>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
constexpr auto FPROP = cutlass::conv::Operator::kFprop;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, Half, Layout, 8, Half, Layout, 8,
    cutlass::epilogue::TmaWarpSpecialized>::CollectiveOp;
using Mainloop = cutlass::conv::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, FPROP, Half, Layout, 8, Half, Layout, 8, float, Tile,
    Cluster, cutlass::conv::collective::StageCount<3>, cutlass::conv::collective::KernelScheduleAuto>::CollectiveOp;
using Problem = cutlass::conv::ConvProblemShape<FPROP, AXES>;
using Kernel = cutlass::conv::kernel::ConvUniversal<Problem, Mainloop, Epilogue>;

extern "C" __global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)
    fprop(const __grid_constant__ Kernel::Params params) {
  extern __shared__ __align__(1024) char shared[];
  Kernel()(params, shared);
}

using Encoder = void (*)(void* map, int type, int rank, void* address, const cuuint64_t* sizes,
                         const cuuint64_t* strides, const cuuint32_t* box, const int* lower, const int* upper,
                         int channels, int pixels, const cuuint32_t* steps, int swizzle);
static Encoder encode;

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  encode(map, type, rank, address, sizes, strides, box, nullptr, nullptr, 0, 0, steps, swizzle);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const int* lower,
                                 const int* upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill) {
  encode(map, type, rank, address, sizes, strides, nullptr, lower, upper, channels, pixels, steps, swizzle);
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;  // old enough that CUTLASS clears a bit in the maps of small tensors
  return CUDA_SUCCESS;
}

struct Geometry {
  cute::array<int, AXES + 2> input, filter;
  cute::array<int, AXES> before, after, stride, dilation;
};

// y = conv(x, w) + residual.
// `launch` receives the grid, the block's threads, its shared bytes and the parameters' size.
extern "C" void prepare(const Geometry* g, Half* x, Half* w, Half* residual, Half* y, Encoder encoder, char* packed,
                        int* launch) {
  encode = encoder;
  Problem problem(cutlass::conv::Mode::kCrossCorrelation, g->input, g->filter, g->before, g->after, g->stride,
                  g->dilation, 1);
  Kernel::StrideD stride;
  cute::for_each(cute::make_seq<AXES + 1>{}, [&](auto i) { cute::get<0, i>(stride) = problem.stride_C[AXES - i]; });
  Kernel::Arguments arguments{problem, {x, w}, {{1.0f, 1.0f}, residual, stride, y, stride}};
  Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);
  memcpy(packed, &params, sizeof params);
  dim3 grid = Kernel::get_grid_shape(params);
  unsigned figures[] = {grid.x, grid.y, grid.z, Kernel::MaxThreadsPerBlock, Kernel::SharedStorageSize, sizeof params};
  memcpy(launch, figures, sizeof figures);
}
