#include "lib/ranks/comm_stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "lib/base/error.h"
#include "lib/base/poll.h"

namespace offstep::ranks {

using device::Direction;

CommStream::CommStream(std::unique_ptr<Collectives> collectives, const Setup& setup,
                       const device::Opener& open, const simd::Target& target)
    : collectives_(std::move(collectives)),
      setup_(setup),
      position_(collectives_->position()),
      message_bytes_(round_up(divide_up(1 << 18, position_.rank_count), kRowAlignment)),
      parts_(std::make_unique<Parts>()),
      target_(target) {
  Parts& parts = *parts_;
  parts.device = open(setup.device);
  const std::int64_t bytes = message_bytes_ * (position_.rank_count + 1);
  parts.messages = parts.device->allocate(bytes);
  if (setup.device != kHost) {
    parts.host_messages = std::make_unique<host::Slab>(bytes);
    parts.pin = parts.device->pin(parts.host_messages->bytes());
    parts.up = parts.device->make_stream(Direction::to_device);
    parts.down = parts.device->make_stream(Direction::to_host);
  }
  parts.mark = parts.device->make_event();
  for (PendingCollective& pending : parts.pending) pending.ended = parts.device->make_event();
  parts.stream = parts.device->make_stream(Direction::within);
}

CommStream::~CommStream() {
  const auto in_flight = [](const PendingCollective& pending) {
    return pending.collective.has_value();
  };
  if (!failure_ && std::ranges::any_of(parts_->pending, in_flight)) stuck_ = !collectives_->abort();
  // Freeing it would hang on the stream, or hand a late rank's data to the next owner.
  if (stuck_) static_cast<void>(parts_.release());
}

void CommStream::abandon(const std::exception& error) noexcept {
  if (failure_) return;
  failure_ = std::current_exception();
  stuck_ = !collectives_->abort();
  on_failure(error);
  try {
    // The caller may free its tensors once it sees the error.
    if (!stuck_) parts_->stream->synchronize();
  } catch (const std::exception& second) {
    on_failure(second);
  }
}

template <class Action>
void CommStream::guarded(Action action) {
  if (failure_) std::rethrow_exception(failure_);
  or_abandon(action);
}

template <class Done>
void CommStream::await(Done done) {
  if (done()) return;
  device::WaitMeter unused;
  device::WaitMeter& waits = meter != nullptr ? *meter : unused;
  waits.begin();
  const bool is_done = poll(setup_.timeout_seconds, [&] {
    waits.poll();
    return done();
  });
  waits.end(device::Holdup::collectives);
  if (is_done) return;
  fail(Fault::ranks, "rank ", position_.rank, " waited ", setup_.timeout_seconds,
       " s for the others. One is dead or late, or has run out of batches without joining");
}

void CommStream::reserve_slots(std::int64_t row_bytes) {
  if (parts_->slots) return;
  parts_->slots = parts_->device->allocate(slots_bytes(position_.rank_count, row_bytes));
  row_bytes_ = row_bytes;
}

std::int64_t CommStream::host_bytes() const {
  const std::int64_t slots = setup_.device == kHost ? kSlots * row_bytes_ : 0;
  return (position_.rank_count + 1) * (message_bytes_ + slots);
}

std::byte* CommStream::own_row(int slot) const {
  return parts_->slots.get() + row_bytes_ * (position_.rank_count + 1) * slot;
}

std::byte* CommStream::rows(int slot) const {
  return own_row(slot) + row_bytes_;
}

void CommStream::follow(void* caller_stream) {
  guarded([&] {
    parts_->mark->record_on_caller(caller_stream);
    // The caller may still be writing its gradients, or reading its weights.
    parts_->stream->wait(*parts_->mark);
  });
}

void CommStream::reserve_sources(std::size_t count) {
  guarded([&] {
    while (parts_->sources.size() < count)
      parts_->sources.push_back({parts_->device->make_event(), parts_->device->make_event()});
  });
}

void CommStream::mark_written(std::size_t source, void* caller_stream) {
  guarded([&] { parts_->sources.at(source).written->record_on_caller(caller_stream); });
}

void CommStream::follow_writer(std::size_t source) {
  guarded([&] { parts_->stream->wait(*parts_->sources.at(source).written); });
}

void CommStream::mark_read(std::size_t source) {
  guarded([&] { parts_->stream->record(*parts_->sources.at(source).read); });
}

void CommStream::await_read(std::size_t source) {
  guarded([&] { await([&] { return parts_->sources.at(source).read->is_reached(); }); });
}

void CommStream::copy(std::byte* to, const std::byte* from, std::int64_t bytes) {
  guarded([&] { parts_->stream->copy(to, from, bytes); });
}

void CommStream::zero(std::byte* to, std::int64_t bytes) {
  guarded([&] { parts_->stream->zero(to, bytes); });
}

double CommStream::scale_of(Format format) const {
  // Only fp16's narrow range is worth a trip from the GPU and back.
  const bool scales = applies_scale() || setup_.device == kHost || format == Format::fp16;
  return scales ? reduction_scale(format, term_count_) : 1;
}

// The library has no device code, so values on a GPU pass through the buffer for messages.
void CommStream::scale_on_host(std::byte* values, std::int64_t bytes, Format format, double scale) {
  const auto multiply = [&](std::byte* on_host, std::int64_t size) {
    simd::scale(target_, format, on_host, size / size_of(format), static_cast<float>(scale));
  };
  await_stream();  // it may still be copying the values in
  if (setup_.device == kHost) return multiply(values, bytes);
  const std::span<std::byte> buffer = parts_->host_messages->bytes();
  for (std::int64_t done = 0; done < bytes; done += std::ssize(buffer)) {
    const std::int64_t size = std::min(std::ssize(buffer), bytes - done);
    cross(parts_->down.get(), buffer.data(), values + done, size);
    multiply(buffer.data(), size);
    cross(parts_->up.get(), values + done, buffer.data(), size);
  }
}

void CommStream::cross(device::Stream* stream, std::byte* to, const std::byte* from,
                       std::int64_t bytes) {
  if (stream == nullptr) return;
  guarded([&] {
    stream->copy(to, from, bytes);
    stream->synchronize();  // the next user of these bytes is not on this stream
  });
}

void CommStream::start(Collective::Kind kind, int slot, const CommLayout& layout) {
  Collective collective{kind, slot, rows(slot), rows(slot), layout.row_bytes(), layout.format, {}};
  if (kind == Collective::reduce_scatter) {
    collective.output = own_row(slot);
    collective.count = layout.row_elements;
    collective.scale = scale_of(layout.format);
    if (collective.scale != 1 && !applies_scale()) {
      scale_on_host(rows(slot), layout.row_bytes() * position_.rank_count, layout.format,
                    std::exchange(collective.scale, 1));
    }
  } else if (kind == Collective::all_gather) {
    collective.input = own_row(slot);
  } else {
    collective.count *= position_.rank_count;
  }
  launch(collective);
}

void CommStream::start_broadcast(std::byte* memory, std::int64_t bytes, int root) {
  next_broadcast_ = (next_broadcast_ + 1) % (kMaxPending - kSlots - 1);
  const int slot = kSlots + 1 + next_broadcast_;
  finish(slot);  // an earlier broadcast may still hold this entry
  launch({Collective::broadcast, slot, memory, memory, bytes, {}, {}, root});
}

void CommStream::launch(const Collective& collective) {
  guarded([&] {
    PendingCollective& pending = parts_->pending.at(collective.slot);
    pending.collective = collective;
    pending.collective->stream = parts_->stream->handle();
    ++collective_count_;
    collectives_->start(*pending.collective);
    parts_->stream->record(*pending.ended);
  });
}

void CommStream::finish(int slot) {
  guarded([&] {
    PendingCollective& pending = parts_->pending.at(slot);
    if (!pending.collective) return;
    await([&] {
      // In this order, because a failed collective can end too.
      const bool passed = pending.ended->is_reached();
      return collectives_->is_done(*pending.collective) && passed;
    });
    pending.collective.reset();
  });
}

void CommStream::drain() {
  for (int slot = 0; slot < kMaxPending; ++slot) finish(slot);
  await_stream();
}

void CommStream::await_stream() {
  guarded([&] {
    parts_->stream->record(*parts_->mark);
    await([&] { return parts_->mark->is_reached(); });
  });
}

void CommStream::gather(std::span<const std::byte> own, std::byte* all) {
  const Parts& parts = *parts_;
  std::byte* on_device = parts.messages.get();
  std::byte* on_host = parts.host_messages ? parts.host_messages->bytes().data() : on_device;
  // A collective that could not be stopped may yet write to these buffers.
  if (failure_) std::rethrow_exception(failure_);

  for (std::int64_t done = 0; done < std::ssize(own); done += message_bytes_) {
    const std::int64_t bytes = std::min(message_bytes_, std::ssize(own) - done);
    std::memcpy(on_host, own.data() + done, bytes);
    cross(parts.up.get(), on_device, on_host, bytes);
    launch({Collective::all_gather, kSlots, on_device, on_device + message_bytes_, bytes, {}, {}});
    finish(kSlots);  // the other ranks' messages must have arrived before they are read
    cross(parts.down.get(), on_host + message_bytes_, on_device + message_bytes_,
          bytes * position_.rank_count);
    for (int rank = 0; rank < position_.rank_count; ++rank) {
      std::memcpy(all + rank * own.size() + done, on_host + message_bytes_ + rank * bytes, bytes);
    }
  }
}

}  // namespace offstep::ranks
