// Carries buckets between one device and the host, on a stream each way.
#pragma once

#include <mutex>
#include <thread>

#include "lib/base/mailbox.h"
#include "lib/engine/progress.h"
#include "lib/host/slab.h"

namespace offstep {

// An error is latched in Progress and ends the bucket's trip; it is never thrown from a trip.
class Link {
 public:
  Link(std::unique_ptr<device::Device> device, std::int64_t slot_bytes, host::Pool& pool,
       Progress& progress);
  ~Link();  // needs an empty pipeline

  device::Device& device() const { return *device_; }
  std::int64_t slot_bytes() const { return slot_bytes_; }
  std::int64_t staging_bytes() const { return std::ssize(staging_.bytes()); }
  bool staging_pinned() const { return staging_pin_ != nullptr; }

  // Gives a new bucket its events, and room in the queues.
  void equip(Bucket& bucket);

  // Fetches what the bucket needs, if anything, and hands it to the workers. Does not block.
  void send_down(Bucket& bucket, void* caller_stream);
  // Once the workers are done: sends any new weights up, and finishes the bucket.
  void send_up(Bucket& bucket);

 private:
  void close_queues();
  void issue_downloads();
  void watch_downloads();
  void watch_uploads();
  void release_staging(Bucket& bucket);
  template <class Action>
  bool attempt(device::Stream& stream, Action action);

  std::unique_ptr<device::Device> device_;
  host::Pool& pool_;
  Progress& progress_;
  std::int64_t slot_bytes_;
  host::Slab staging_;
  std::unique_ptr<device::Pin> staging_pin_;
  std::unique_ptr<device::Stream> down_, up_;
  std::mutex up_mutex_;  // any worker may be the one that finishes a bucket
  Mailbox<std::byte> free_slots_;
  Mailbox<Bucket> to_issue_, landing_, returning_;
  std::vector<std::jthread> threads_;
};

}  // namespace offstep
