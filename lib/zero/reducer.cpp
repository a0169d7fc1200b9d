#include "lib/zero/reducer.h"

#include <algorithm>

namespace offstep::zero {
namespace {

// Collectives that may be running while backward goes on. As many slots are kept for them.
constexpr std::size_t kMaxInFlight = 2;
// On a GPU, sending lags by the largest gradient and this many buckets.
constexpr std::int64_t kLagBuckets = 8;

bool holds(const CommBucket& bucket, const Tensor& tensor) {
  return std::ranges::count(bucket.layout.segments, tensor.spec.index, &Segment::tensor) > 0;
}

}  // namespace

Reducer::Entry& Reducer::entry_of(int index) {
  return *std::ranges::lower_bound(entries_, index, {},
                                   [](const Entry& entry) { return entry.tensor->spec.index; });
}

void Reducer::open(std::span<Tensor* const> tensors) {
  negotiating_ = negotiating_ || tensors.size() != entries_.size();
  if (negotiating_) {
    entries_.clear();
    for (Tensor* tensor : tensors) entries_.push_back({tensor});
    order_.clear();
    buckets_.clear();
    comm_.reserve_sources(entries_.size());
  }
  std::int64_t largest_bytes = 0;
  for (Entry& entry : entries_) {
    entry = {.tensor = entry.tensor, .ordered = entry.ordered, .end = entry.end};
    progress_.begin_pass(*entry.tensor);
    largest_bytes = std::max(largest_bytes, entry.tensor->spec.caller_bytes());
  }
  const std::int64_t comm_bucket_bytes = exchange_.row_bytes() * (rank_group_.size() + 1);
  lag_bytes_ = comm_.device() == kHost ? 0 : largest_bytes + kLagBuckets * comm_bucket_bytes;
  for (CommBucket& bucket : buckets_) {
    bucket.slot = -1;
    bucket.packed.assign(bucket.packed.size(), false);
  }
  retired_ = launched_ = sent_ = old_ = 0;
  taken_ = {};
  arrivals_ = negotiated_arrivals_ = 0;
  unnegotiated_bytes_ = arrived_bytes_ = 0;
  open_ = true;
}

void Reducer::plan(std::span<Tensor* const> order) {
  for (const Tensor* tensor : order) entry_of(tensor->spec.index).ordered = true;
  for (CommBucket& bucket : exchange_.plan(order)) {
    for (const Segment& segment : bucket.layout.segments)
      entry_of(segment.tensor).end = buckets_.size() + 1;
    bucket.packed.resize(bucket.layout.segments.size());
    buckets_.push_back(std::move(bucket));
  }
}

// Plans the tensors that every rank has, or will not get. Says whether all ranks have ended.
bool Reducer::negotiate(bool has_ended) {
  message_.clear();
  for (const Entry& entry : entries_) message_.push_back(entry.arrival);
  message_.push_back(has_ended ? 1 : 0);
  const std::span<const double> all = rank_group_.gather(message_);
  const auto value = [&](int rank, std::size_t at) { return all[rank * message_.size() + at]; };
  const auto ended = [&](int rank) { return value(rank, entries_.size()) != 0; };
  bool all_ended = true;
  for (int rank = 0; rank < rank_group_.size(); ++rank) all_ended = all_ended && ended(rank);

  std::vector<std::pair<double, Tensor*>> ready;
  for (std::size_t at = 0; at < entries_.size(); ++at) {
    bool settled = !entries_[at].ordered;
    double latest = 0;
    for (int rank = 0; rank < rank_group_.size(); ++rank) {
      const double arrival = value(rank, at);
      settled = settled && (arrival > 0 || ended(rank));
      latest = std::max(latest, arrival > 0 ? arrival : static_cast<double>(message_.size()));
    }
    if (settled) ready.emplace_back(latest, entries_[at].tensor);
  }
  std::ranges::stable_sort(ready, {}, [](const auto& pair) { return pair.first; });
  for (const auto& [latest, tensor] : ready) order_.push_back(tensor);
  plan(std::span(order_).last(ready.size()));
  negotiated_arrivals_ = arrivals_;
  unnegotiated_bytes_ = 0;
  send_all();  // with no lag, since every rank must have sent these before the next message
  return all_ended;
}

int Reducer::free_slot() {
  if (std::ranges::count(taken_, false) == 0) {
    CommBucket& oldest = buckets_[retired_];
    launch_up_to(++retired_);
    // The workers may still be reading the slot.
    progress_.wait_finished(oldest.piece_set);
    return oldest.slot;
  }
  const auto slot = static_cast<int>(std::ranges::find(taken_, false) - taken_.begin());
  taken_.at(slot) = true;
  return slot;
}

void Reducer::pack(std::size_t position, std::optional<int> only_tensor) {
  CommBucket& bucket = buckets_[position];
  const CommLayout& layout = bucket.layout;
  if (bucket.slot < 0) bucket.slot = free_slot();
  for (std::size_t at = 0; at < layout.segments.size(); ++at) {
    const Segment& segment = layout.segments[at];
    if (bucket.packed[at] || segment.tensor != only_tensor.value_or(segment.tensor)) continue;
    Entry& entry = entry_of(segment.tensor);
    // Backward may still be writing the gradient.
    if (entry.arrival > 0 && !entry.packed) comm_.follow_writer(source_of(entry));
    exchange_.pack(layout, segment, bucket.slot, entry.gradient);
    bucket.packed[at] = entry.packed = true;
    if (position + 1 < entry.end) continue;
    comm_.mark_read(source_of(entry));
    entry.sent_before_read = sent_;
  }
}

// Both look from the back, which is where the latest gradients usually are.
bool Reducer::is_full(const CommBucket& bucket) {
  const auto& segments = bucket.layout.segments;
  return std::all_of(segments.rbegin(), segments.rend(),
                     [&](const Segment& segment) { return entry_of(segment.tensor).arrival > 0; });
}

bool Reducer::is_old(const CommBucket& bucket) {
  const auto& segments = bucket.layout.segments;
  return std::all_of(segments.rbegin(), segments.rend(), [&](const Segment& segment) {
    const Entry& entry = entry_of(segment.tensor);
    return entry.arrival > 0 && arrived_bytes_ - entry.bytes_before > lag_bytes_;
  });
}

void Reducer::send_next() {
  pack(sent_, std::nullopt);
  comm_.start(ranks::Collective::reduce_scatter, buckets_[sent_].slot, buckets_[sent_].layout);
  if (++sent_ > kMaxInFlight) launch_up_to(sent_ - kMaxInFlight);
}

// Stops at the first bucket that lacks a gradient.
void Reducer::send_up_to(std::size_t end) {
  while (sent_ < std::min(end, buckets_.size()) && is_full(buckets_[sent_])) send_next();
}

void Reducer::send_all() {
  while (sent_ < buckets_.size()) send_next();
}

void Reducer::launch_up_to(std::size_t end) {
  for (; launched_ < end; ++launched_) {
    CommBucket& bucket = buckets_[launched_];
    comm_.finish(bucket.slot);  // the workers must not read a gradient that is being reduced
    exchange_.launch(bucket, comm_.own_row(bucket.slot), comm_.idle_stream());
  }
}

void Reducer::take(const Tensor& tensor, const std::byte* gradient, void* stream) {
  Entry& entry = entry_of(tensor.spec.index);
  if (entry.arrival > 0 && (entry.packed || gradient != entry.gradient)) {
    fail(Fault::invalid_state, tensor.spec.name,
         " got a second gradient in one backward, after its first was sent to the other ranks. "
         "Reentrant checkpointing of a shared weight does that: use use_reentrant=False. In C, end "
         "each backward with offstep_end_backward");
  }
  comm_.or_abandon([&] {
    comm_.mark_written(source_of(entry), stream);
    if (entry.arrival > 0) return;
    entry.gradient = gradient;
    entry.arrival = ++arrivals_;
    entry.bytes_before = arrived_bytes_;
    arrived_bytes_ += tensor.spec.caller_bytes();
    if (!negotiating_) {
      while (old_ < buckets_.size() && is_old(buckets_[old_])) ++old_;
      return send_up_to(old_ + kMaxInFlight);  // which waits for no bucket but old ones
    }
    unnegotiated_bytes_ += tensor.spec.caller_bytes();
    if (unnegotiated_bytes_ >= bucket_bytes_) negotiate(false);
  });
}

// Sends those of the gradient's buckets that can go, and as few later ones as will do.
void Reducer::send_for(const Entry& entry) {
  for (std::size_t at = sent_; at < entry.end && is_full(buckets_[at]); ++at) {
    if (holds(buckets_[at], *entry.tensor)) send_up_to(at + 1);
  }
  // The stream then has work while the caller waits for the last of them to be filled.
  if (entry.end <= sent_) return send_up_to(entry.end - 1 + kMaxInFlight);
  if (!fits_in_slots(entry)) send_up_to(entry.end);
}

// Whether each of the gradient's unsent buckets can have a slot, in which to wait for its turn.
bool Reducer::fits_in_slots(const Entry& entry) const {
  const std::size_t slots_needed = std::count_if(
      buckets_.begin() + static_cast<std::ptrdiff_t>(sent_), buckets_.end(),
      [&](const CommBucket& bucket) { return bucket.slot >= 0 || holds(bucket, *entry.tensor); });
  return slots_needed + kMaxInFlight <= taken_.size();
}

void Reducer::release(const Tensor& tensor) {
  const Entry& entry = entry_of(tensor.spec.index);
  if (entry.arrival == 0) return;
  if (!entry.ordered && entry.arrival > negotiated_arrivals_)
    comm_.or_abandon([&] { negotiate(false); });
  if (entry.ordered && entry.end == 0) return;  // it has no elements
  if (entry.ordered) comm_.or_abandon([&] { send_for(entry); });
  if (!entry.ordered || (entry.end > sent_ && !fits_in_slots(entry))) {
    fail(Fault::invalid_state, "the gradient of ", tensor.spec.name,
         " cannot be sent before others that have not come on every rank. Keep it as it is until "
         "offstep_end_backward");
  }
  comm_.or_abandon([&] {
    // What is left is copied to the slots of buckets that are not full yet, to wait for the rest.
    for (std::size_t at = sent_; at < entry.end; ++at) {
      if (holds(buckets_[at], tensor)) pack(at, tensor.spec.index);
    }
    launch_up_to(entry.sent_before_read);  // a collective ahead of the copy may have failed
    comm_.await_read(source_of(entry));  // the caller may overwrite the gradient once this returns
  });
}

void Reducer::total() {
  message_.clear();
  for (const Entry& entry : entries_) {
    message_.push_back(entry.tensor->own_squares());
    message_.push_back(entry.arrival);
  }
  std::span<const double> all = rank_group_.gather(message_);
  for (Entry& entry : entries_) entry.tensor->squares = 0;
  while (!all.empty()) {
    for (Entry& entry : entries_) {
      entry.tensor->squares += all[0];
      entry.user_count += all[1] > 0 ? 1 : 0;
      all = all.subspan(2);
    }
  }
}

void Reducer::close() {
  open_ = false;
  comm_.or_abandon([&] {
    while (negotiating_ && !negotiate(true)) {
    }
    send_all();
    launch_up_to(sent_);
    progress_.wait_all();  // the workers may still be measuring the sums
    total();

    int most_users = 0;
    for (const Entry& entry : entries_) most_users = std::max(most_users, entry.user_count);
    const bool negotiated = std::exchange(negotiating_, false);
    used_by_all_.resize(entries_.size());
    for (std::size_t at = 0; at < entries_.size(); ++at) {
      const bool used = entries_[at].user_count == most_users;
      negotiating_ = negotiating_ || (!negotiated && used != used_by_all_[at]);
      used_by_all_[at] = used;
    }
    if (!negotiated) return;
    // Negotiating left a short comm bucket at each turn.
    buckets_.clear();
    plan(order_);
  });
}

}  // namespace offstep::zero
