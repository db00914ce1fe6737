#include "pages.h"

#include <cstdint>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace localspec {

#ifdef _WIN32

void* map_pages(size_t size) {
    return VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap_pages(void* memory, size_t) { VirtualFree(memory, 0, MEM_RELEASE); }

// Unlocking pages that are not locked takes them out of the working set.
void release_pages(const void* data, size_t size) { VirtualUnlock(const_cast<void*>(data), size); }

#else

void* map_pages(size_t size) {
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    return memory;
}

void unmap_pages(void* memory, size_t size) { munmap(memory, size); }

void release_pages(const void* data, size_t size) {
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    const uintptr_t first = (uintptr_t(data) + page - 1) / page * page,
                    end = (uintptr_t(data) + size) / page * page;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

#endif

}  // namespace localspec
