// Weights and their pager, through the C API alone.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "offstep/pager.h"
#include "test/cpp/support/trainer.h"

using Indices = std::vector<std::int32_t>;
using Sizes = std::vector<std::int64_t>;
inline const std::vector<int> kPagingDevices = {OFFSTEP_HOST, 0};

inline std::int64_t room_for(std::int64_t bytes) {
  return (bytes + 511) / 512 * 512;
}

inline offstep_pager_stats stats_of(offstep_pager* pager) {
  offstep_pager_stats stats{};
  stats.size = sizeof stats;
  OK(offstep_pager_get_stats(pager, &stats));
  return stats;
}

// Each use queues a read of its weights, and verify() compares those with what the host then held.
class PagedWeights {
 public:
  using Bytes = reference::Bytes;

  // The sizes are in bytes, and even. Weights with an odd index are not pinned.
  PagedWeights(int device, const Sizes& sizes, int stream_count = 1) {
    for (int i = 0; i < stream_count; ++i) callers.emplace_back(device);
    for (const std::int64_t bytes : sizes) host.push_back(fresh_values(bytes));
    open();
  }
  ~PagedWeights() { close(); }

  void open() {
    OK(offstep_pager_create(callers[0].device(), &pager));
    for (int i = 0; i < count(); ++i) OK(add(i));
  }
  void close() { offstep_pager_destroy(std::exchange(pager, nullptr)); }
  int count() const { return static_cast<int>(host.size()); }
  void* stream(int number = 0) const { return callers[number].stream(); }
  offstep_pager_stats stats() const { return stats_of(pager); }

  offstep_status add(int index) {
    return offstep_pager_add(pager, index, nullptr, host[index].data(), std::ssize(host[index]),
                             1 - index % 2);
  }

  // Gives the pager poisoned memory, which every later use must lie in.
  void set_budget(std::int64_t bytes) {
    std::byte* memory = callers[0].allocate(bytes);
    callers[0].write(memory, Bytes(bytes, std::byte{0xff}));
    callers[0].finish();
    OK(offstep_pager_set_memory(pager, memory, bytes));
    budget = {memory, static_cast<std::size_t>(bytes)};
  }

  offstep_status acquire(const Indices& indices, int on = 0) {
    pointers.assign(indices.size(), nullptr);
    return offstep_pager_acquire(pager, indices.data(), indices.size(), stream(on),
                                 pointers.data());
  }
  offstep_status release(const Indices& indices, int on = 0) const {
    return offstep_pager_release(pager, indices.data(), indices.size(), stream(on));
  }

  // Of the weights that were acquired last.
  void read(const Indices& indices, int on = 0) {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const Bytes& values = host[indices[i]];
      const auto* start = static_cast<const std::byte*>(pointers[i]);
      if (!budget.empty())
        REQUIRE((start >= budget.data() && start + values.size() <= budget.data() + budget.size()));
      OK(offstep_pager_before_host_use(pager, indices[i], 0));
      reads_.push_back({indices[i], callers[on].begin_read(start, values.size()), values});
    }
  }

  void use(const Indices& indices, int on = 0, int stall_microseconds = 0) {
    OK(acquire(indices, on));
    if (stall_microseconds > 0) callers[on].stall(stall_microseconds);
    read(indices, on);
    OK(release(indices, on));
  }

  void edit(int index) {
    const Bytes values = fresh_values(std::ssize(host[index]));
    OK(offstep_pager_before_host_use(pager, index, 1));
    std::ranges::copy(values, host[index].begin());
  }

  void verify() {
    for (Caller& caller : callers) caller.finish();
    for (const Read& read : std::exchange(reads_, {})) {
      INFO("a use of weight ", read.index);
      REQUIRE(std::memcmp(read.found, read.expected.data(), read.expected.size()) == 0);
    }
  }

  std::deque<Caller> callers;
  std::vector<Bytes> host;
  offstep_pager* pager = nullptr;
  std::vector<void*> pointers;
  std::span<std::byte> budget;

 private:
  struct Read {
    int index;
    const std::byte* found;
    Bytes expected;
  };

  Bytes fresh_values(std::int64_t bytes) {
    return reference::random(bytes / 2, reference::Format::bf16, versions_++);
  }

  std::uint64_t versions_ = 0;
  std::vector<Read> reads_;
};

// An optimizer for those weights, which are the bf16 ones that a Trainer starts with.
struct PagedTrainer {
  explicit PagedTrainer(const Setup& setup)
      : weights(setup.route.device, sizes_in_bytes(setup)), trainer(setup, false) {
    for (int i = 0; i < weights.count(); ++i) trainer.weights[i] = weights.host[i].data();
  }

  static Sizes sizes_in_bytes(const Setup& setup) {
    Sizes sizes = setup.sizes;
    for (std::int64_t& size : sizes) size *= 2;
    return sizes;
  }

  PagedWeights weights;
  Trainer trainer;
};
