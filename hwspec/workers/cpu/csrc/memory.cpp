#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace hwspec {
namespace {

constexpr Index kHugePage = 2 << 20;
constexpr Index kRegion = 64 << 20;
constexpr Index kAlignment = 128;

Index padding(const char* address, Index alignment) {
    return Index(-reinterpret_cast<std::uintptr_t>(address) % alignment);
}

class Scratch {
public:
    void* at_least(Index bytes) {
        if (bytes > size_) {
            // Contexts grow by a token at a time, so leave room.
            const Index roomy = bytes + bytes / 2;
            memory_.reset(new char[roomy + kAlignment]);
            size_ = roomy;
        }
        return memory_.get() + padding(memory_.get(), kAlignment);
    }

private:
    std::unique_ptr<char[]> memory_;
    Index size_ = 0;
};

}  // namespace

std::shared_ptr<char> huge_pages(Index bytes) {
    const Index mapped = bytes + kHugePage;
    void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (base == MAP_FAILED) throw std::bad_alloc();
    char* start = static_cast<char*>(base);
    start += padding(start, kHugePage);
#if defined(__linux__) && defined(MADV_HUGEPAGE)
    madvise(start, bytes, MADV_HUGEPAGE);  // only advice: small pages work too
#endif
    return std::shared_ptr<char>(start, [base, mapped](char*) { munmap(base, mapped); });
}

std::shared_ptr<char> Arena::take(Index bytes) {
    std::lock_guard<std::mutex> lock(mutex_);
    std::shared_ptr<char> region = region_.lock();
    if (!region || used_ + bytes > size_) {
        const Index size = std::max(bytes, kRegion);
        region_ = region = huge_pages(size);
        size_ = size;
        used_ = 0;
    }
    char* piece = region.get() + used_;
    used_ += bytes + padding(piece + bytes, kAlignment);
    return std::shared_ptr<char>(region, piece);
}

void Arena::shorten(const char* piece, Index bytes, Index kept) {
    std::lock_guard<std::mutex> lock(mutex_);
    const std::shared_ptr<char> region = region_.lock();
    if (region && piece + bytes + padding(piece + bytes, kAlignment) == region.get() + used_)
        used_ = piece - region.get() + kept + padding(piece + kept, kAlignment);
}

void* scratch(Index bytes) {
    thread_local Scratch memory;
    return memory.at_least(bytes);
}

void* task_scratch(Index bytes) {
    thread_local Scratch memory;
    return memory.at_least(bytes);
}

void* outer_scratch(Index bytes) {
    thread_local Scratch memory;
    return memory.at_least(bytes);
}

}  // namespace hwspec
