// Reads each golden input, runs it, and writes the output where `autotune verify` can judge it.
// Usage: app GOLDEN_DIR OUTPUT_DIR [--interleaved]

#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

namespace fs = std::filesystem;

constexpr size_t kChannels = 3, kPixels = 16 * 16;

// Stands in for copying the buffer to the GPU and calling enqueueV3. It reads planar data.
std::vector<float> infer(const std::vector<float>& image) {
  std::vector<float> grey(kPixels);
  for (size_t i = 0; i < kPixels; ++i)
    grey[i] = 0.299f * image[i] + 0.587f * image[kPixels + i] + 0.114f * image[2 * kPixels + i];
  return grey;
}

// The bug: RGBRGB..., as image libraries store pixels, where the model takes RR...GG...BB...
std::vector<float> interleave(const std::vector<float>& planar) {
  std::vector<float> mixed(planar.size());
  for (size_t c = 0; c < kChannels; ++c)
    for (size_t i = 0; i < kPixels; ++i) mixed[i * kChannels + c] = planar[c * kPixels + i];
  return mixed;
}

int main(int argc, char** argv) {
  const bool interleaved = argc == 4 && std::string(argv[3]) == "--interleaved";
  if ((argc != 3 && !interleaved) || !fs::is_directory(argv[1])) {
    std::cerr << "usage: app GOLDEN_DIR OUTPUT_DIR [--interleaved]\n";
    return 2;
  }
  for (const auto& sample : fs::directory_iterator(argv[1])) {
    if (!sample.is_directory()) continue;
    std::vector<float> image(kChannels * kPixels);
    std::ifstream in(sample.path() / "input_image.bin", std::ios::binary);
    in.read(reinterpret_cast<char*>(image.data()), image.size() * sizeof(float));

    const std::vector<float> grey = infer(interleaved ? interleave(image) : image);

    const fs::path folder = fs::path(argv[2]) / sample.path().filename();
    fs::create_directories(folder);
    std::ofstream out(folder / "output_grey.bin", std::ios::binary);
    out.write(reinterpret_cast<const char*>(grey.data()), grey.size() * sizeof(float));
    if (!in || !out.flush()) {
      std::cerr << "cannot process " << sample.path() << "\n";
      return 2;
    }
  }
}
