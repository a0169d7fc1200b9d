// What planning and the pipeline know of paged weights. lib/paging has the pager itself.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

namespace offstep {

// As PyTorch's allocator aligns tensors, so that a GPU chooses the same kernels for a paged weight.
inline constexpr std::int64_t kPagedAlignmentBytes = 512;

// The device memory that keeps the link busy, for weights of these sizes.
std::int64_t default_paging_bytes(std::span<const std::int64_t> weight_bytes);

// How long the caller's streams waited for paged weights, by what those were waiting for.
struct PagingWaits {
  double for_steps = 0, for_link = 0;
};

// A weight whose host memory a pager copies from. An update announces its writes to it.
class PagedWeight {
 public:
  virtual ~PagedWeight() = default;
  // If this weight has been removed and its memory is paged again, the new weight. Otherwise null.
  virtual std::shared_ptr<PagedWeight> successor() noexcept = 0;
  // Returns once no copy will read the memory as the update writes it. `follows` is a stream of the
  // caller's, on `device`, whose queued work the update waits for in any case.
  virtual void begin_write(int device, std::optional<void*> follows) noexcept = 0;
  virtual void end_write() noexcept = 0;  // on any thread
  // The same for all weights of one pager, which `pager` tells apart. That is null once removed.
  virtual PagingWaits last_waits() = 0;
  virtual const void* pager() const = 0;
};

}  // namespace offstep
