// Carries buckets between one device and the host, on a stream each way.
#pragma once

#include <mutex>
#include <thread>

#include "lib/base/mailbox.h"
#include "lib/host/slab.h"
#include "lib/pipeline/progress.h"

namespace offstep {

// An error is latched in Progress and ends the bucket's trip; it is never thrown from a trip.
class CopyEngine {
 public:
  CopyEngine(std::unique_ptr<device::Device> device, host::Pool& pool, Progress& progress);

  device::Device& device() const { return *device_; }

  // Where gradients land before they are added to a sum. Resizing needs an empty pipeline.
  void resize_staging(std::int64_t slot_bytes);
  std::int64_t slot_bytes() const { return staging_ ? staging_->slot_bytes : 0; }
  std::int64_t staging_bytes() const { return staging_ ? std::ssize(staging_->slab.bytes()) : 0; }
  std::int64_t pinned_staging_bytes() const { return staging_ ? staging_->pin->bytes() : 0; }

  // Throws, without latching, if this is no stream of the device, or is capturing a graph.
  void require_stream(void* caller_stream);

  // Gives a new bucket its events, and room in the queues.
  void prepare(Bucket& bucket);

  // Fetches what the bucket needs, if anything, and hands it to the workers. Does not block.
  void send_down(Bucket& bucket, void* caller_stream);
  // Once the workers are done: sends any new weights up, and finishes the bucket.
  void send_up(Bucket& bucket);

 private:
  struct Staging {
    explicit Staging(std::int64_t slot_bytes)
        : slot_bytes(slot_bytes), slab(kStagingSlots * slot_bytes) {}
    std::int64_t slot_bytes;
    host::Slab slab;
    std::unique_ptr<device::Pin> pin;
    Mailbox<std::byte> free_slots;
  };

  // A thread, and the buckets that wait for it.
  struct Stage {
    ~Stage() { inbox.close(); }
    Mailbox<Bucket> inbox;
    std::jthread thread;
  };

  void issue_downloads();
  void watch_downloads();
  void watch_uploads();
  void skip_wait_in_trace(device::Stream& stream, Bucket& bucket);
  void release_staging(Bucket& bucket);
  template <class Action>
  bool attempt(device::Stream& stream, Action action);
  template <class Route>
  void copy(device::Stream& stream, const Bucket& bucket, Route route);

  std::unique_ptr<device::Device> device_;
  host::Pool& pool_;
  Progress& progress_;
  std::unique_ptr<Staging> staging_;
  std::unique_ptr<device::Event> trial_;
  void* checked_stream_ = nullptr;
  std::unique_ptr<device::Stream> down_, up_;
  std::mutex up_mutex_;  // any worker may be the one that finishes a bucket
  Stage uploading_, downloading_,
      issuing_;  // a thread stops before the inbox that it posts to goes
};

}  // namespace offstep
