// Runs a generated net on the files `weights` and `input`, and writes a file for each way of calling it.

#include "net.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

namespace {

void require(cudaError_t status) {
    if (status == cudaSuccess) return;
    std::fprintf(stderr, "%s\n", cudaGetErrorString(status));
    std::_Exit(1);
}

void *allocate(size_t bytes) {
    void *memory = nullptr;
    require(cudaMalloc(&memory, bytes));
    return memory;
}

void *upload(const char *path, size_t bytes) {
    std::vector<char> content(bytes);
    std::ifstream(path, std::ios::binary).read(content.data(), bytes);
    void *memory = allocate(bytes);
    require(cudaMemcpy(memory, content.data(), bytes, cudaMemcpyHostToDevice));
    require(cudaDeviceSynchronize());
    return memory;
}

// One caller's stream and memory.
struct Caller {
    const void *weights, *input;
    int batch;
    void *output = allocate(net_output_bytes(batch)), *workspace = allocate(net_workspace_bytes(batch));
    cudaStream_t stream = nullptr;

    Caller(const void *weights, const void *input, int batch) : weights(weights), input(input), batch(batch) {
        require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    }

    // With NaN, so that no earlier result can pass for a later one.
    void poison() const {
        require(cudaMemsetAsync(output, 0xff, net_output_bytes(batch), stream));
        require(cudaMemsetAsync(workspace, 0xff, net_workspace_bytes(batch), stream));
    }

    void run() const { require(net_run(weights, input, output, workspace, batch, stream)); }

    void save(const std::string &path) const {
        std::vector<char> content(net_output_bytes(batch));
        require(cudaMemcpyAsync(content.data(), output, content.size(), cudaMemcpyDeviceToHost, stream));
        require(cudaStreamSynchronize(stream));
        std::ofstream(path, std::ios::binary).write(content.data(), content.size());
    }
};

}  // namespace

int main(int, char **arguments) {
    const int batch = std::atoi(arguments[1]);
    const void *weights = upload("weights", net_weights_bytes()), *input = upload("input", net_input_bytes(batch));
    const auto call = [&](const std::string &way, int times) {
        const Caller caller(weights, input, batch);
        for (int n = 0; n < times; ++n) {
            caller.poison();
            caller.run();
        }
        caller.save(way);
    };

    // The threads come first, so that they also race for whatever a first call sets up.
    std::thread first(call, "thread_0", 200), second(call, "thread_1", 200);
    first.join();
    second.join();
    call("plain", 1);

    const Caller captured(weights, input, batch);
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    require(cudaStreamBeginCapture(captured.stream, cudaStreamCaptureModeGlobal));
    captured.run();
    require(cudaStreamEndCapture(captured.stream, &graph));
    require(cudaGraphInstantiate(&replay, graph, 0));
    for (int n = 0; n < 2; ++n) {
        captured.poison();
        require(cudaGraphLaunch(replay, captured.stream));
    }
    captured.save("capture");
}
