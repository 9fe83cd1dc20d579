// A stand-in for the CUDA runtime. It hands every call to one Python function, as a name and integers.
// It has only what an export and the example may call, so anything else fails to link.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>

using Handler = int (*)(const char *call, int count, const std::intptr_t *values);
static Handler handler;

static std::map<const void *, const char *> &kernel_names() {
    static std::map<const void *, const char *> names;
    return names;
}

template <class... Values> static cudaError_t forward(const char *call, Values... values) {
    const std::intptr_t integers[] = {(std::intptr_t)values...};
    return cudaError_t(handler(call, sizeof...(values), integers));
}

template <class... Values> static CUresult encode_tiled(Values... values) { return CUresult(forward("encode_tiled", values...)); }
template <class... Values> static CUresult encode_im2col(Values... values) { return CUresult(forward("encode_im2col", values...)); }

extern "C" {

void set_handler(Handler function) { handler = function; }

// What nvcc's own start-up code and launch stubs refer to.
void **__cudaRegisterFatBinary(void *) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void **, const char *stub, char *, const char *name) { kernel_names()[stub] = name; }
void __cudaInitModule() { __builtin_trap(); }
void __cudaGetKernel() { __builtin_trap(); }
void __cudaPopCallConfiguration() { __builtin_trap(); }
void __cudaLaunchKernel() { __builtin_trap(); }

cudaError_t cudaGetDevice(int *device) { return forward("get_device", device); }
cudaError_t cudaDriverGetVersion(int *version) { return forward("driver_version", version); }

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    return attribute == cudaDevAttrMultiProcessorCount ? forward("sm_count", value, device) : cudaErrorNotSupported;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorNotSupported;
    return forward("allow_shared", kernel_names().at(kernel), value);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long,
                                             cudaDriverEntryPointQueryResult *) {
    // The casts pick each template's arguments from the driver's own declarations.
    const auto tiled = static_cast<decltype(cuTensorMapEncodeTiled) *>(encode_tiled);
    const auto im2col = static_cast<decltype(cuTensorMapEncodeIm2col) *>(encode_im2col);
    return forward("entry_point", name, function, version, tiled, im2col);
}

cudaError_t cudaMemsetAsync(void *start, int value, size_t bytes, cudaStream_t stream) {
    return forward("memset", start, value, bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    const dim3 grid = config->gridDim, block = config->blockDim;
    const bool overlaps = config->numAttrs == 1 && config->attrs->id == cudaLaunchAttributeProgrammaticStreamSerialization
                          && config->attrs->val.programmaticStreamSerializationAllowed == 1;
    if (grid.y * grid.z * block.y * block.z != 1 || config->numAttrs != overlaps) return cudaErrorNotSupported;
    return forward("launch", kernel_names().at(kernel), grid.x, block.x, config->dynamicSmemBytes, overlaps, arguments, config->stream);
}

#ifdef WITH_MEMORY  // for the example's own code; an export must link without these
cudaError_t cudaMalloc(void **address, size_t bytes) { return forward("malloc", address, bytes); }
cudaError_t cudaFree(void *address) { return forward("free", address); }
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    return forward(kind == cudaMemcpyHostToDevice ? "upload" : "download", to, from, bytes);
}
const char *cudaGetErrorString(cudaError_t) { return "the stand-in runtime failed"; }
#endif

}
