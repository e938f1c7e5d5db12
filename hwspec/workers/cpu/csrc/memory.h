// Memory for weights and for temporaries.
#pragma once

#include <memory>
#include <mutex>

#include "kernels.h"

namespace hwspec {

// Untouched memory, on huge pages where the system has them: a stream of weights would otherwise wait on the TLB.
std::shared_ptr<char> huge_pages(Index bytes);

// Cuts pieces from large regions, so that matrices smaller than a huge page share one. A region is freed with the
// last of its pieces.
class Arena {
public:
    std::shared_ptr<char> take(Index bytes);
    // Takes back the end of a piece of `bytes`, if no other has been cut since. Otherwise that end stays untouched.
    void shorten(const char* piece, Index bytes, Index kept);

private:
    std::mutex mutex_;
    std::weak_ptr<char> region_;
    Index used_ = 0, size_ = 0;
};

// The calling thread's temporary memory, aligned to a cache line. It is valid until that thread asks again.
void* scratch(Index bytes);

// The same, for a kernel that calls others, which use `scratch` meanwhile.
void* outer_scratch(Index bytes);

// The same, for one task of a kernel that holds `scratch` meanwhile.
void* task_scratch(Index bytes);

}  // namespace hwspec
