#include "lib/pipeline/link.h"

#include <algorithm>

#include "lib/base/thread.h"

namespace offstep {
namespace {

// Joins copies that continue each other on both sides.
class Copier {
 public:
  explicit Copier(device::Stream& stream) : stream_(stream) {}

  void add(std::byte* to, const std::byte* from, std::int64_t bytes) {
    if (to != to_ + bytes_ || from != from_ + bytes_) {
      flush();
      to_ = to;
      from_ = from;
    }
    bytes_ += bytes;
  }

  void flush() {
    if (bytes_ == 0) return;
    stream_.copy(to_, from_, static_cast<std::size_t>(bytes_));
    total_bytes += std::exchange(bytes_, 0);
    ++copies;
  }

  std::int64_t total_bytes = 0, copies = 0;

 private:
  device::Stream& stream_;
  std::byte* to_ = nullptr;
  const std::byte* from_ = nullptr;
  std::int64_t bytes_ = 0;
};

bool fetches(const Piece& piece) {
  return piece.incoming_gradient() != nullptr || piece.tensor->orders.fetch_weights;
}

Traffic copy_down(device::Stream& stream, const Bucket& bucket) {
  Copier copier(stream);
  for (const Array array : {kWeights, kGradient}) {
    for (const Piece& piece : bucket.pieces) {
      const Tensor& tensor = *piece.tensor;
      const std::byte* weights = tensor.orders.fetch_weights ? piece.caller_weights() : nullptr;
      const std::byte* from = array == kWeights ? weights : piece.incoming_gradient();
      if (from == nullptr) continue;
      std::byte* to =
          bucket.staging != nullptr ? bucket.staged(piece) : tensor.host(array, piece.first);
      copier.add(to, from, piece.count * size_of(tensor.spec.format));
    }
    copier.flush();
  }
  return {.bytes_to_host = copier.total_bytes, .copies = copier.copies};
}

Traffic copy_up(device::Stream& stream, const Bucket& bucket) {
  Copier copier(stream);
  for (const Piece& piece : bucket.pieces) {
    const Tensor& tensor = *piece.tensor;
    copier.add(piece.caller_weights(), tensor.host(kWeights, piece.first),
               piece.count * size_of(tensor.spec.format));
  }
  copier.flush();
  return {.bytes_to_device = copier.total_bytes, .copies = copier.copies};
}

}  // namespace

Link::Link(std::unique_ptr<device::Device> device, host::Pool& pool, Progress& progress)
    : device_(std::move(device)),
      pool_(pool),
      progress_(progress),
      trial_(device_->make_event()),
      down_(device_->make_stream(device::Direction::to_host)),
      up_(device_->make_stream(device::Direction::to_device)) {
  threads_.reserve(3);
  try {
    threads_.push_back(start_thread("offstep-issue", [this] { issue_downloads(); }));
    threads_.push_back(start_thread("offstep-down", [this] { watch_downloads(); }));
    threads_.push_back(start_thread("offstep-up", [this] { watch_uploads(); }));
  } catch (...) {
    close_queues();
    throw;
  }
}

Link::~Link() {
  close_queues();
}

void Link::close_queues() {
  for (Mailbox<Bucket>* queue : {&to_issue_, &landing_, &returning_}) queue->close();
}

void Link::resize_staging(std::int64_t slot_bytes) {
  auto staging = std::make_unique<Staging>(slot_bytes);
  const std::span<std::byte> memory = staging->slab.bytes();
  std::ranges::fill(memory, std::byte{0});
  staging->pin = device_->pin(memory);
  for (int slot = 0; slot < kStagingSlots; ++slot)
    staging->free_slots.post(&memory[slot * slot_bytes]);
  staging_ = std::move(staging);
}

void Link::require_stream(void* caller_stream) {
  device_->require_not_capturing(caller_stream);
  if (caller_stream == checked_stream_) return;
  trial_->record_on_caller(caller_stream);
  checked_stream_ = caller_stream;
}

void Link::equip(Bucket& bucket) {
  bucket.ready = device_->make_event();
  bucket.landed = device_->make_event();
  bucket.returned = device_->make_event();
  for (Mailbox<Bucket>* queue : {&to_issue_, &landing_, &returning_}) queue->reserve(1);
}

// Says whether the action ran and worked. If not, no copy of the stream is left running, as far as
// the device still answers.
template <class Action>
bool Link::attempt(device::Stream& stream, Action action) {
  try {
    if (!progress_.failed()) {
      action();
      return true;
    }
  } catch (const std::exception& error) {
    progress_.latch(error);
  }
  try {
    stream.synchronize();
  } catch (const std::exception& error) {
    progress_.latch(error);
  }
  return false;
}

void Link::send_down(Bucket& bucket, void* caller_stream) {
  if (bucket.work() != Work::touch) {
    attempt(*down_, [&] { bucket.ready->record_on_caller(caller_stream); });
  }
  // A bucket that needs nothing from the device is stepped even after an error. That keeps the
  // host's state whole, so that it can be saved.
  if (std::ranges::any_of(bucket.pieces, fetches)) {
    to_issue_.post(&bucket);
  } else {
    pool_.submit(bucket.node(), bucket);
  }
}

// A copy is queued behind the caller's work, which a trace should not show as copying.
void Link::skip_wait_in_trace(device::Stream& stream, Bucket& bucket) {
  if (!progress_.traces()) return;
  attempt(stream, [&] {
    device::Event& ready = *bucket.ready;
    if (ready.is_reached()) return;
    ready.synchronize();
    progress_.begin_stage(bucket);
  });
}

// On its own thread, because it sleeps when the staging slots run out.
void Link::issue_downloads() {
  while (Bucket* bucket = to_issue_.take()) {
    if (bucket->work() == Work::accumulate) bucket->staging = staging_->free_slots.take();
    attempt(*down_, [&] {
      // Backward may still be writing these gradients.
      down_->wait(*bucket->ready);
      progress_.begin_stage(*bucket);
      progress_.count(copy_down(*down_, *bucket));
      down_->record(*bucket->landed);
    });
    landing_.post(bucket);
  }
}

void Link::watch_downloads() {
  while (Bucket* bucket = landing_.take()) {
    skip_wait_in_trace(*down_, *bucket);
    // The workers must not read a bucket before it has landed.
    if (attempt(*down_, [&] { bucket->landed->synchronize(); })) {
      progress_.landed(*bucket);
      pool_.submit(bucket->node(), *bucket);
    } else {
      release_staging(*bucket);
      progress_.dropped(*bucket);
    }
  }
}

void Link::send_up(Bucket& bucket) {
  release_staging(bucket);
  if (bucket.work() != Work::update) return progress_.finished(bucket);
  const std::lock_guard lock(up_mutex_);
  attempt(*up_, [&] {
    // Backward, or any other work of the caller's, may still be reading these weights.
    up_->wait(*bucket.ready);
    progress_.begin_stage(bucket);
    progress_.count(copy_up(*up_, bucket));
    up_->record(*bucket.returned);
  });
  returning_.post(&bucket);
}

void Link::watch_uploads() {
  while (Bucket* bucket = returning_.take()) {
    skip_wait_in_trace(*up_, *bucket);
    // Forward must not start on weights that are still on their way.
    attempt(*up_, [&] { bucket->returned->synchronize(); });
    progress_.finished(*bucket);
  }
}

void Link::release_staging(Bucket& bucket) {
  if (bucket.staging != nullptr) staging_->free_slots.post(std::exchange(bucket.staging, nullptr));
}

}  // namespace offstep
