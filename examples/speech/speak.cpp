// Turns features of any length into audio, with the one decoder that is linked in. docs/export.md has the commands.
// Each NAME.f32 holds float32 values, channels by frames, and gives NAME.wav.

#include "decoder.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

namespace fs = std::filesystem;
using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

constexpr int BATCH = 1;
constexpr uint32_t SAMPLE_RATE = 22050;

void require(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

DeviceMemory allocate(size_t bytes) {
    void *memory = nullptr;
    require(cudaMalloc(&memory, bytes));
    return {memory, cudaFree};
}

DeviceMemory upload(const fs::path &path, size_t bytes) {
    std::vector<char> content(bytes);
    if (fs::file_size(path) != bytes || !std::ifstream(path, std::ios::binary).read(content.data(), bytes))
        throw std::runtime_error("cannot read " + path.string() + " as " + std::to_string(bytes) + " bytes");
    DeviceMemory memory = allocate(bytes);
    require(cudaMemcpy(memory.get(), content.data(), bytes, cudaMemcpyHostToDevice));
    return memory;
}

std::vector<float> decode(const DeviceMemory &weights, const fs::path &path) {
    const size_t bytes = fs::file_size(path), frame_bytes = decoder_input_bytes(BATCH, 1);
    const int frames = int(std::min<size_t>(bytes / frame_bytes, INT_MAX));
    int64_t shape[3];  // batch, 1, samples
    if (bytes % frame_bytes || decoder_output_shape(BATCH, frames, shape) != cudaSuccess)
        throw std::runtime_error(path.string() + " holds no number of frames that the decoder takes");

    std::vector<float> samples(shape[2]);
    const size_t output_bytes = decoder_output_bytes(BATCH, frames);
    const DeviceMemory input = upload(path, bytes), output = allocate(output_bytes);
    const DeviceMemory workspace = allocate(decoder_workspace_bytes(BATCH, frames));
    require(decoder_run(weights.get(), input.get(), output.get(), workspace.get(), BATCH, frames, nullptr));
    require(cudaMemcpy(samples.data(), output.get(), output_bytes, cudaMemcpyDeviceToHost));
    return samples;
}

// One channel of 16 bits. The samples are from -1 to 1.
void write_wav(const fs::path &path, const std::vector<float> &samples) {
    std::ofstream file(path, std::ios::binary);
    const auto put = [&](uint32_t value, int bytes) {
        for (int byte = 0; byte < bytes; ++byte) file.put(char(value >> 8 * byte));
    };
    const uint32_t data_bytes = uint32_t(2 * samples.size());
    file << "RIFF", put(36 + data_bytes, 4);
    file << "WAVEfmt ", put(16, 4);
    put(1, 2), put(1, 2);  // plain samples, one channel
    put(SAMPLE_RATE, 4), put(2 * SAMPLE_RATE, 4), put(2, 2), put(16, 2);
    file << "data", put(data_bytes, 4);
    for (const float sample : samples) put(uint32_t(std::lround(sample * 32767)), 2);
    if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

}  // namespace

int main(int count, char **arguments) {
    try {
        if (count < 3) throw std::runtime_error("usage: speak decoder.weights NAME.f32...");
        const DeviceMemory weights = upload(arguments[1], decoder_weights_bytes());
        for (const fs::path features : std::vector<char *>(arguments + 2, arguments + count)) {
            if (features.extension() != ".f32") throw std::runtime_error(features.string() + " is no .f32 file");
            const std::vector<float> samples = decode(weights, features);
            const fs::path wav = fs::path(features).replace_extension(".wav");
            write_wav(wav, samples);
            std::printf("wrote %s: %.2f seconds\n", wav.string().c_str(), double(samples.size()) / SAMPLE_RATE);
        }
        return 0;
    } catch (const std::exception &error) {
        std::fprintf(stderr, "speak: %s\n", error.what());
        return 1;
    }
}
