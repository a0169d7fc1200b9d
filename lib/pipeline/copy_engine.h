#pragma once

#include <mutex>
#include <thread>

#include "lib/base/mailbox.h"
#include "lib/host/slab.h"
#include "lib/pipeline/scheduler.h"

namespace offstep {

// Copies buckets between one device and the host, with a stream for each direction. An error in a
// copy is never thrown: it is latched in Progress, and ends the bucket's trip. The pipeline must be
// empty when this is destroyed.
class CopyEngine {
 public:
  CopyEngine(std::unique_ptr<device::Device> device, Scheduler& scheduler, Progress& progress);

  device::Device& device() const { return *device_; }

  // Resizing the slots needs an empty pipeline.
  void resize_staging(StagingPlan plan);
  StagingPlan staging() const { return staging_ ? staging_->plan : StagingPlan{}; }
  std::int64_t staging_bytes() const { return staging_ ? std::ssize(staging_->slab.bytes()) : 0; }
  std::int64_t pinned_staging_bytes() const { return staging_ ? staging_->pin->bytes() : 0; }

  // Throws, without latching, if the stream is not of this device or is capturing a graph.
  void require_stream(void* caller_stream);

  // These tell whether the stream last given to require_stream() has run out of work.
  void mark_caller_stream() noexcept;
  bool has_reached_mark() noexcept;

  // Gives a new bucket its events, and room in the queues.
  void prepare(Bucket& bucket);

  // Fetches what the bucket needs, if anything, and hands it to the scheduler. Does not block.
  void send_down(Bucket& bucket, void* caller_stream);
  // Sends the new weights up, and finishes the bucket.
  void send_up(Bucket& bucket);
  void release_staging(Bucket& bucket);

 private:
  // Pinned slots, each of which belongs to one bucket from its download until its work is done.
  struct Staging {
    explicit Staging(StagingPlan plan) : plan(plan), slab(plan.bytes()) {}
    StagingPlan plan;
    host::Slab slab;
    std::unique_ptr<device::Pin> pin;
    Mailbox<std::byte> free_slots;
  };

  // One of the engine's threads, and the buckets that wait for it.
  struct Stage {
    ~Stage() { inbox.close(); }
    Mailbox<Bucket> inbox;
    std::jthread thread;
  };

  std::byte* take_slot();
  void set_short_of_slots(bool is_short);
  void issue_downloads();
  void watch_downloads();
  void watch_uploads();
  void skip_wait_in_trace(device::Stream& stream, Bucket& bucket);
  template <class Action>
  bool attempt(device::Stream& stream, Action action);
  template <class Route>
  void copy(device::Stream& stream, const Bucket& bucket, Route route);

  std::unique_ptr<device::Device> device_;
  Scheduler& scheduler_;
  Progress& progress_;
  std::unique_ptr<Staging> staging_;
  std::unique_ptr<device::Event> mark_;  // on the caller's stream
  bool is_marked_ = false;
  bool is_short_of_slots_ = false;  // from when they run out until no bucket waits for one
  void* checked_stream_ = nullptr;
  std::unique_ptr<device::Stream> down_, up_;
  std::mutex up_mutex_;  // any worker may be the one that finishes a bucket
  // In this order, so that each thread is joined before the inbox that it posts to is destroyed.
  Stage uploading_, downloading_, issuing_;
};

}  // namespace offstep
