#pragma once

#include "lib/engine/registry.h"
#include "lib/pipeline/pipeline.h"
#include "lib/ranks/comm_stream.h"

namespace offstep::zero {

// The contents of one collective, and this rank's pieces of them.
struct CommBucket {
  CommLayout layout;
  PieceSet piece_set = {};
  // For the Reducer: the slot that it has, if any, and which of its segments are in there.
  int slot = -1;
  std::vector<bool> packed = {};
};

// Moves sliced tensors between the ranks and through the pipeline, one comm bucket at a time.
class Exchange {
 public:
  Exchange(ranks::CommStream& comm, Pipeline& pipeline, const Registry& tensors,
           const Options& options);

  std::int64_t row_bytes() const { return row_bytes_; }
  std::vector<CommBucket> plan(std::span<Tensor* const> tensors) const;

  // Copies a segment of every rank's slice of `whole` into a slot. Null stands for zeros.
  void pack(const CommLayout& layout, const Segment& segment, int slot, const std::byte* whole);
  // Starts this rank's pieces, on the gradients in `reduced` if that is not null.
  void launch(CommBucket& bucket, const std::byte* reduced, void* caller_stream);

  // Runs the tensors' passes. If `reduces`, their given gradients are first reduced over the ranks.
  // After an update, every rank has all the new weights.
  void run(std::span<Tensor* const> tensors, bool reduces, void* caller_stream);

  // Gives every rank the weights of rank 0. Each must hold the tensors whole.
  void broadcast(std::span<Tensor* const> tensors, void* caller_stream);

 private:
  template <class Visit>
  void for_each_row(const CommLayout& layout, const Segment& segment, Visit visit) const;
  void start_reducing(const CommLayout& layout, int slot);
  bool is_gathered_in_place(const CommLayout& layout) const;
  void start_gathering(const CommLayout& layout, int slot);
  void unpack(const CommLayout& layout, int slot, std::optional<int> but_for_rank);

  ranks::CommStream& comm_;
  Pipeline& pipeline_;
  const Registry& tensors_;
  const Options& options_;
  std::int64_t row_bytes_;
  std::vector<Tensor*> planned_;  // those of the last run
  std::vector<CommBucket> buckets_;
};

}  // namespace offstep::zero
