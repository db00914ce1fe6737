// Scratch is working memory that is reused by every forward pass.
#pragma once

#include <cstdint>
#include <vector>

namespace localspec {

class Scratch {
  public:
    // At least `size` bytes, aligned to a cache line. What it held is lost if it has to grow.
    uint8_t* reserve(size_t size) {
        const size_t lines = size / sizeof(Line) + 1;
        if (lines > lines_.size()) lines_ = std::vector<Line>(lines + lines / 4);
        return data();
    }
    uint8_t* data() { return reinterpret_cast<uint8_t*>(lines_.data()); }

  private:
    struct alignas(64) Line {
        uint8_t bytes[64];
    };
    std::vector<Line> lines_;
};

}  // namespace localspec
