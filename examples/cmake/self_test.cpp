// Runs a net of one input and one output on what oracle_values.py stored, and checks every element.
// The build defines NET, the net's name, NET_HEADER, and BATCH_AND_SIZES: `batch`, then a number for each named size.

#include NET_HEADER

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdio>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#define JOIN(prefix, name) prefix##_##name
#define PREFIXED(prefix, name) JOIN(prefix, name)
#define NET_FUNCTION(name) PREFIXED(NET, name)

namespace {

struct Limits { double low, high; };
using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

void require(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T> std::vector<T> read_file(const std::string &path, size_t count) {
    std::ifstream file(path, std::ios::binary);
    std::vector<T> values(count);
    if (!file.read(reinterpret_cast<char *>(values.data()), count * sizeof(T)) || file.peek() != EOF)
        throw std::runtime_error(path + " is missing or was made for another build; run oracle_values.py");
    return values;
}

DeviceMemory allocate(size_t bytes) {
    void *memory = nullptr;
    require(cudaMalloc(&memory, bytes));
    return {memory, cudaFree};
}

DeviceMemory upload(const std::string &path, size_t bytes) {
    DeviceMemory memory = allocate(bytes);
    require(cudaMemcpy(memory.get(), read_file<char>(path, bytes).data(), bytes, cudaMemcpyHostToDevice));
    return memory;
}

template <class T> std::vector<double> download(const DeviceMemory &memory, size_t bytes) {
    std::vector<T> values(bytes / sizeof(T));
    require(cudaMemcpy(values.data(), memory.get(), bytes, cudaMemcpyDeviceToHost));
    return {values.begin(), values.end()};
}

bool passes(const std::string &folder) {
    int batch;
    std::string dtype;
    if (!(std::ifstream(folder + "/case.txt") >> batch >> dtype))
        throw std::runtime_error(folder + " has no case.txt; run oracle_values.py");

    const size_t output_bytes = NET_FUNCTION(output_bytes)(BATCH_AND_SIZES);
    const DeviceMemory weights = upload(folder + "/weights.bin", NET_FUNCTION(weights_bytes)());
    const DeviceMemory input = upload(folder + "/input.bin", NET_FUNCTION(input_bytes)(BATCH_AND_SIZES));
    const DeviceMemory output = allocate(output_bytes);
    const DeviceMemory workspace = allocate(NET_FUNCTION(workspace_bytes)(BATCH_AND_SIZES));
    require(NET_FUNCTION(run)(weights.get(), input.get(), output.get(), workspace.get(), BATCH_AND_SIZES, nullptr));

    const std::vector<double> values = dtype == "float16"    ? download<__half>(output, output_bytes)
                                       : dtype == "bfloat16" ? download<__nv_bfloat16>(output, output_bytes)
                                       : dtype == "int32"    ? download<int>(output, output_bytes)
                                                             : download<float>(output, output_bytes);
    const std::vector<Limits> limits = read_file<Limits>(folder + "/limits.bin", values.size());
    size_t wrong = 0;
    for (size_t i = 0; i < values.size(); ++i) {
        const bool within = limits[i].low <= values[i] && values[i] <= limits[i].high;  // a NaN is not
        if (!within && wrong++ == 0)
            std::printf("element %zu is %g, outside [%g, %g]\n", i, values[i], limits[i].low, limits[i].high);
    }
    std::printf("%zu of %zu elements disagree with the oracle\n", wrong, values.size());
    return wrong == 0;
}

}  // namespace

int main(int count, char **arguments) {
    try {
        if (count != 2) throw std::runtime_error("usage: self_test FOLDER/self_test");
        return passes(arguments[1]) ? 0 : 1;
    } catch (const std::exception &error) {
        std::fprintf(stderr, "self_test: %s\n", error.what());
        return 2;
    }
}
