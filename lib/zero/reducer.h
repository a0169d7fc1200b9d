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
//
// Only the caller's thread moves comm buckets on, and it also launches backward's kernels. If it
// waited for the gradient that it has just queued, a GPU would run dry. So there, sending lags: the
// caller waits only for gradients that are well behind the newest, or that it wants back. What is
// sent in a call depends on the calls so far and never on timing, so that collectives of the
// model's own fall in the same place on every rank.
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
    int arrival = 0;                   // from 1; 0 if it has not come
    std::int64_t bytes_before = 0;     // of the gradients that came earlier
    bool ordered = false;              // it is in the comm buckets
    bool packed = false;               // some of it has been read
    std::size_t end = 0;               // just past its last comm bucket
    std::size_t sent_before_read = 0;  // comm buckets ahead of the last copy from it
    int user_count = 0;
  };

  Entry& entry_of(int index);
  std::size_t source_of(const Entry& entry) const { return &entry - entries_.data(); }
  void plan(std::span<Tensor* const> order);
  bool negotiate(bool has_ended);
  bool is_full(const CommBucket& bucket);
  bool is_old(const CommBucket& bucket);
  void send_next();
  void send_up_to(std::size_t end);
  void send_all();
  void send_for(const Entry& entry);
  bool fits_in_slots(const Entry& entry) const;
  int free_slot();
  void pack(std::size_t position, std::optional<int> only_tensor);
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
  // A gradient is old once it and the later ones come to more than the lag. Buckets before this
  // mark hold only old ones.
  std::size_t old_ = 0;
  std::int64_t lag_bytes_ = 0, arrived_bytes_ = 0;
  std::array<bool, ranks::CommStream::kSlots> taken_{};
  int arrivals_ = 0, negotiated_arrivals_ = 0;
  std::int64_t unnegotiated_bytes_ = 0;
  std::vector<double> message_;
};

}  // namespace offstep::zero
