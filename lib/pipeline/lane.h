// The route of one device's tensors through the workers: over a link, or in place.
#pragma once

#include <memory>
#include <vector>

#include "lib/pipeline/link.h"

namespace offstep {

class Lane {
 public:
  // `link` is null in place.
  Lane(std::unique_ptr<Link> link, std::int64_t bucket_bytes, const simd::Target& target,
       host::Pool& pool, Progress& progress);

  Link* link() const { return link_.get(); }

  // Adds enough buckets that all of this tensor can be in flight beside the others.
  void make_room_for(const Tensor& tensor);

  // Starts the first bucket of these pieces, which must outlive it, and returns its length.
  std::size_t submit(std::span<const Piece> pieces, void* caller_stream);

  // Of the tensors that it has room for.
  std::int64_t model_bytes = 0, state_bytes = 0;

 private:
  friend struct Bucket;

  std::unique_ptr<Link> link_;
  std::int64_t bucket_bytes_;
  const simd::Target& target_;
  host::Pool& pool_;
  Progress& progress_;
  std::vector<std::unique_ptr<Bucket>> buckets_;  // used in turn
  std::size_t next_ = 0;
};

}  // namespace offstep
