#pragma once

#include <deque>

#include "lib/ranks/rank_group.h"
#include "lib/zero/exchange.h"

namespace offstep::zero {

// Reduces the gradients of one backward as they arrive, and adds them to the host's sums (ZeRO-2).
//
// Ranks may make their gradients in different orders, and not all the same ones, yet comm buckets
// must go in one order. An order that is far from the real one would keep most gradients on the
// device. So in the first backward the ranks negotiate, after each bucket's worth, on what they all
// have. Later ones follow the order that this found, until the tensors that all ranks use change.
class Reducer {
 public:
  Reducer(ranks::RankGroup& rank_group, Exchange& exchange, Progress& progress,
          std::int64_t bucket_bytes)
      : rank_group_(rank_group),
        comm_(rank_group.comm()),
        exchange_(exchange),
        progress_(progress),
        bucket_bytes_(bucket_bytes) {}

  bool is_open() const { return open_; }
  // The tensors must be at rest, in the order of their indices, and have their passes planned.
  void open(std::span<Tensor* const> tensors);
  void take(const Tensor& tensor, const std::byte* gradient, void* stream);
  // Waits until the tensor's gradient has been read. Throws if that has to wait for later ones.
  void release(const Tensor& tensor);
  // Sends what is left, with zeros for what is missing, and totals each tensor's squares.
  void close();
  // After close(): whether any rank gave a gradient to the tensor at this position.
  bool was_used(std::size_t position) const { return entries_[position].user_count > 0; }

 private:
  // How far one tensor's gradient has got in the open backward.
  struct Entry {
    Tensor* tensor;
    const std::byte* gradient = nullptr;
    int arrival = 0;       // from 1; 0 if it has not come
    bool ordered = false;  // it is in the comm buckets
    bool packed = false;   // some of it has been read
    std::size_t end = 0;   // just past its last comm bucket
    int user_count = 0;
  };

  Entry& entry_of(int index);
  void plan(std::span<Tensor* const> order);
  bool negotiate(bool has_ended);
  void send(bool even_if_missing);
  int free_slot();
  void pack(CommBucket& bucket, std::optional<int> only_tensor);
  void launch_up_to(std::size_t end);
  void total();

  ranks::RankGroup& rank_group_;
  ranks::CommStream& comm_;
  Exchange& exchange_;
  Progress& progress_;
  std::int64_t bucket_bytes_;

  bool open_ = false, negotiating_ = true;
  std::vector<Entry> entries_;
  std::vector<Tensor*> order_;
  std::vector<bool> used_by_all_;  // when the order was found
  std::deque<CommBucket> buckets_;
  // Buckets before these marks have given their slot back, gone to the workers, and been sent.
  std::size_t retired_ = 0, launched_ = 0, sent_ = 0;
  std::array<bool, ranks::CommStream::kSlots> taken_{};
  int arrivals_ = 0, negotiated_arrivals_ = 0;
  std::int64_t unnegotiated_bytes_ = 0;
  std::vector<double> message_;
};

}  // namespace offstep::zero
