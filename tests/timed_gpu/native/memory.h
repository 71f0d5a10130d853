// Device memory is address space that is never touched, but by small copies. All of this needs the lock.
#pragma once
#include <cstddef>
#include <map>

namespace timed {

// Larger copies and messages take their time and move nothing, so they cost no RAM.
constexpr size_t MOVED_BYTES = 64 << 10;

class Ranges {
    std::map<const char *, size_t> size_by_start;

public:
    void add(const void *start, size_t bytes) { size_by_start[static_cast<const char *>(start)] = bytes; }
    // Returns the size, or 0 if no range starts there.
    size_t remove(const void *start);
    bool holds(const void *address) const;
};

Ranges &device_ranges();
Ranges &pinned_ranges();

void *reserve_addresses(size_t bytes);
size_t used_bytes();
size_t free_bytes();
bool take_memory(size_t bytes);
void return_memory(size_t bytes);

}  // namespace timed
