// Allocation and release of whole pages, through the operating system.
#pragma once

#include <cstddef>

namespace localspec {

// Returns null if there is not enough memory.
void* map_pages(size_t size);
void unmap_pages(void* memory, size_t size);

// Takes the whole pages within a range out of this process's memory. They must be mapped from a
// file, or hold nothing that is needed.
void release_pages(const void* data, size_t size);

}  // namespace localspec
