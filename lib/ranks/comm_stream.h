#pragma once

#include <array>
#include <exception>
#include <span>
#include <vector>

#include "lib/device/device.h"
#include "lib/device/wait_meter.h"
#include "lib/host/slab.h"
#include "lib/ranks/collectives.h"

namespace offstep::ranks {

// Owns a few buffers ("slots") on the ranks' device, and one stream that fills them and runs
// collectives on them. Only the caller's thread uses it.
//
// The stream may write a slot from the first copy into it until finish(). After a reduction, the
// pipeline reads own_row(), so the slot must not be used again until those pieces have finished.
// Only finish(), drain() and await_read() wait for other ranks, with a time limit. Nothing is built
// on a collective's result before it is finished, so a failed collective's output is never used.
class CommStream {
 public:
  static constexpr int kSlots = 5;
  // A collective may be pending for each slot, one for messages, and eight for broadcasts in place.
  static constexpr int kMaxPending = kSlots + 1 + 8;

  static std::int64_t slots_bytes(int rank_count, std::int64_t row_bytes) {
    return row_bytes * kSlots * (rank_count + 1);
  }

  CommStream(std::unique_ptr<Collectives> collectives, const Setup& setup,
             const device::Opener& open, const simd::Target& target);
  ~CommStream();

  RankPosition position() const { return position_; }
  int device() const { return setup_.device; }
  std::optional<int> numa_node() const { return parts_->device->numa_node(); }

  void require_not_capturing(void* stream) { parts_->device->require_not_capturing(stream); }

  // Each slot has a row for every rank, and one more that is this rank's own. Only the first call
  // takes memory.
  void reserve_slots(std::int64_t row_bytes);
  std::int64_t host_bytes() const;
  std::int64_t collective_count() const { return collective_count_; }
  std::byte* rows(int slot) const;
  std::byte* own_row(int slot) const;

  // Later reductions have at most this many terms that are not zero, and give their sum times
  // scale_of().
  void set_term_count(int count) { term_count_ = count; }
  double scale_of(Format format) const;
  bool applies_scale() const { return collectives_->applies_scale(); }

  // These queue work on the stream. follow() makes it wait for what the caller has queued so far.
  void follow(void* caller_stream);
  void copy(std::byte* to, const std::byte* from, std::int64_t bytes);
  void zero(std::byte* to, std::int64_t bytes);
  void start(Collective::Kind kind, int slot, const CommLayout& layout);
  void start_broadcast(std::byte* memory, std::int64_t bytes, int root);

  // A source is memory of the caller's that the stream copies from, and has a number below `count`.
  // With these the stream waits for one source, and not for all that the caller has queued since.
  void reserve_sources(std::size_t count);
  void mark_written(std::size_t source, void* caller_stream);  // by what it has queued so far
  void follow_writer(std::size_t source);
  void mark_read(std::size_t source);  // by what this stream has queued so far
  void await_read(std::size_t source);

  void finish(int slot);  // waits for its collective, so that its result may be read
  void drain();           // waits for all that is queued, so that no source is still being read

  // Every rank's message, end to end. They must be of one length, and in host memory.
  void gather(std::span<const std::byte> own, std::byte* all);

  // A stream of the device that never has to wait.
  void* idle_stream() const { return parts_->down ? parts_->down->handle() : nullptr; }

  // Ends the collectives for good. Later calls throw the first such error.
  void abandon(const std::exception& error) noexcept;
  // Runs `action`, and abandons if it throws: ranks that leave a series of collectives half-way can
  // never get back in step.
  template <class Action>
  void or_abandon(Action action) {
    try {
      action();
    } catch (const std::exception& error) {
      abandon(error);
      throw;
    }
  }
  std::function<void(const std::exception&)> on_failure = [](const std::exception&) {};
  device::WaitMeter* meter = nullptr;  // which is told of every wait for the other ranks

 private:
  // A collective that has been started and not yet seen to end, if there is one.
  struct PendingCollective {
    std::optional<Collective> collective;
    std::unique_ptr<device::Event> ended;
  };
  // When a source has been written by the caller, and when it has been read here.
  struct SourceEvents {
    std::unique_ptr<device::Event> written, read;
  };
  // Everything that must be leaked if a collective cannot be stopped, since it may still use it.
  struct Parts {
    std::unique_ptr<device::Device> device;
    device::Buffer slots, messages;
    std::unique_ptr<host::Slab> host_messages;  // this and the next three are null on the host
    std::unique_ptr<device::Pin> pin;
    std::unique_ptr<device::Stream> up, down;
    std::unique_ptr<device::Event> mark;
    std::array<PendingCollective, kMaxPending> pending;
    std::vector<SourceEvents> sources;
    std::unique_ptr<device::Stream> stream;
  };

  template <class Action>
  void guarded(Action action);
  template <class Done>
  void await(Done done);
  void launch(const Collective& collective);
  void await_stream();
  void cross(device::Stream* stream, std::byte* to, const std::byte* from, std::int64_t bytes);
  void scale_on_host(std::byte* values, std::int64_t bytes, Format format, double scale);

  std::unique_ptr<Collectives> collectives_;
  Setup setup_;
  RankPosition position_;
  std::int64_t message_bytes_, row_bytes_ = 0, collective_count_ = 0;
  std::unique_ptr<Parts> parts_;
  std::exception_ptr failure_;
  simd::Target target_;
  int next_broadcast_ = 0, term_count_ = 1;
  bool stuck_ = false;
};

}  // namespace offstep::ranks
