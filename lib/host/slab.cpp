#include "lib/host/slab.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <system_error>

#include "lib/base/error.h"
#include "lib/base/numbers.h"

namespace offstep::host {

Slab::Slab(std::int64_t bytes) : owner_(getpid()) {
  if (bytes == 0) return;
  constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
  const auto length = static_cast<std::size_t>(round_up(bytes, sysconf(_SC_PAGESIZE)));
  std::size_t space = length + kHugePageBytes;
  void* const mapping =
      mmap(nullptr, space, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    const std::string reason = std::generic_category().message(errno);
    fail(Fault::out_of_memory, "cannot map ", bytes_text(bytes), " of host memory: ", reason,
         "; check ulimit -v and vm.overcommit_memory");
  }

  // Start on a huge page, and give the slack back.
  void* start = mapping;
  std::align(kHugePageBytes, length, start, space);
  bytes_ = {static_cast<std::byte*>(start), length};
  if (start != mapping) munmap(mapping, length + kHugePageBytes - space);
  if (space > length) munmap(bytes_.data() + length, space - length);

  madvise(start, length, MADV_HUGEPAGE);
  madvise(start, length, MADV_DONTFORK);
}

Slab::~Slab() {
  // In a child these addresses are free, and may hold something else by now.
  if (!bytes_.empty() && getpid() == owner_) munmap(bytes_.data(), bytes_.size());
}

bool is_readable(const std::byte* memory, std::int64_t bytes) {
  for (const std::byte* end : {memory, memory + bytes - 1}) {
    std::byte copy{};
    const iovec to{&copy, 1};
    const iovec from{const_cast<std::byte*>(end), 1};
    if (process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT) return false;
  }
  return true;
}

}  // namespace offstep::host
