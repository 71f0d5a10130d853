#include "memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "node.h"

namespace timed {

// It starts at what a real context takes, which no allocator accounts for.
static size_t used = 512 << 20;

size_t Ranges::remove(const void *start) {
    auto range = size_by_start.extract(static_cast<const char *>(start));
    return range ? range.mapped() : 0;
}

bool Ranges::holds(const void *address) const {
    auto after = size_by_start.upper_bound(static_cast<const char *>(address));
    return after != size_by_start.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

Ranges &device_ranges() {
    static Ranges *ranges = new Ranges;
    return *ranges;
}

Ranges &pinned_ranges() {
    static Ranges *ranges = new Ranges;
    return *ranges;
}

void *reserve_addresses(size_t bytes) {
    void *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) die("no address space left for " + std::to_string(bytes) + " bytes");
    madvise(start, bytes, MADV_NOHUGEPAGE);
    return start;
}

size_t used_bytes() { return used; }
size_t free_bytes() { return std::max<size_t>(gpu().total_bytes, used) - used; }
void return_memory(size_t bytes) { used -= bytes; }

bool take_memory(size_t bytes) {
    if (bytes > free_bytes()) return false;
    used += bytes;
    return true;
}

}  // namespace timed
