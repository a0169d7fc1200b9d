#include "lib/ranks/channel.h"

#include <algorithm>
#include <cstring>

#include "lib/base/error.h"
#include "lib/base/poll.h"

namespace offstep::ranks {

using device::Direction;

Channel::Channel(std::unique_ptr<Transport> transport, const Setup& setup,
                 const device::Opener& open)
    : transport_(std::move(transport)),
      setup_(setup),
      place_(transport_->place()),
      message_bytes_(round_up(divide_up(1 << 18, place_.rank_count), kRowAlignment)),
      parts_(std::make_unique<Parts>()) {
  Parts& parts = *parts_;
  parts.device = open(setup.device);
  const std::int64_t bytes = message_bytes_ * (place_.rank_count + 1);
  parts.messages = parts.device->allocate(bytes);
  if (setup.device != kHost) {
    parts.host_messages = std::make_unique<host::Slab>(bytes);
    parts.pin = parts.device->pin(parts.host_messages->bytes());
    parts.up = parts.device->make_stream(Direction::to_device);
    parts.down = parts.device->make_stream(Direction::to_host);
  }
  parts.mark = parts.device->make_event();
  for (Flight& flight : parts.flights) flight.ended = parts.device->make_event();
  parts.stream = parts.device->make_stream(Direction::within);
}

Channel::~Channel() {
  const auto in_flight = [](const Flight& flight) { return flight.collective.has_value(); };
  if (!failure_ && std::ranges::any_of(parts_->flights, in_flight)) stuck_ = !transport_->abort();
  // Freeing it would hang on the stream, or hand a late rank's data to the next owner.
  if (stuck_) static_cast<void>(parts_.release());
}

void Channel::abandon(const std::exception& error) noexcept {
  if (failure_) return;
  failure_ = std::current_exception();
  stuck_ = !transport_->abort();
  on_failure(error);
  try {
    // The caller may free its tensors once it sees the error.
    if (!stuck_) parts_->stream->synchronize();
  } catch (const std::exception& second) {
    on_failure(second);
  }
}

template <class Action>
void Channel::guarded(Action action) {
  if (failure_) std::rethrow_exception(failure_);
  or_abandon(action);
}

template <class Done>
void Channel::await(Done done) {
  if (poll(setup_.timeout_seconds, done)) return;
  fail(Fault::ranks, "rank ", place_.rank, " waited ", setup_.timeout_seconds,
       " s for the others. One is dead or late, or has run out of batches without joining");
}

void Channel::reserve_slots(std::int64_t row_bytes) {
  if (parts_->slots) return;
  parts_->slots = parts_->device->allocate(slots_bytes(place_.rank_count, row_bytes));
  row_bytes_ = row_bytes;
}

std::int64_t Channel::host_bytes() const {
  const std::int64_t slots = setup_.device == kHost ? kSlots * row_bytes_ : 0;
  return (place_.rank_count + 1) * (message_bytes_ + slots);
}

std::byte* Channel::own_row(int slot) const {
  return parts_->slots->data() + row_bytes_ * (place_.rank_count + 1) * slot;
}

std::byte* Channel::rows(int slot) const {
  return own_row(slot) + row_bytes_;
}

void Channel::follow(void* caller_stream) {
  guarded([&] {
    parts_->mark->record_on_caller(caller_stream);
    // The caller may still be writing its gradients, or reading its weights.
    parts_->stream->wait(*parts_->mark);
  });
}

void Channel::copy(std::byte* to, const std::byte* from, std::int64_t bytes) {
  guarded([&] { parts_->stream->copy(to, from, bytes); });
}

void Channel::zero(std::byte* to, std::int64_t bytes) {
  guarded([&] { parts_->stream->zero(to, bytes); });
}

void Channel::start(Collective::Kind kind, int slot, const Parcel& parcel) {
  Collective collective{kind, slot, rows(slot), rows(slot), parcel.row_bytes(), parcel.format, {}};
  if (kind == Collective::reduce_scatter) {
    collective.output = own_row(slot);
    collective.count = parcel.row_elements;
  } else if (kind == Collective::all_gather) {
    collective.input = own_row(slot);
  } else {
    collective.count *= place_.rank_count;
  }
  launch(collective);
}

void Channel::start_broadcast(std::byte* memory, std::int64_t bytes, int root) {
  next_flight_ = (next_flight_ + 1) % (kFlights - kSlots - 1);
  const int flight = kSlots + 1 + next_flight_;
  finish(flight);
  launch({Collective::broadcast, flight, memory, memory, bytes, {}, {}, root});
}

void Channel::launch(const Collective& collective) {
  guarded([&] {
    Flight& flight = parts_->flights.at(collective.slot);
    flight.collective = collective;
    flight.collective->stream = parts_->stream->handle();
    ++collective_count_;
    transport_->start(*flight.collective);
    parts_->stream->record(*flight.ended);
  });
}

void Channel::finish(int slot) {
  guarded([&] {
    Flight& flight = parts_->flights.at(slot);
    if (!flight.collective) return;
    await([&] {
      // In this order, because a failed collective can end too.
      const bool passed = flight.ended->is_reached();
      return transport_->is_done(*flight.collective) && passed;
    });
    flight.collective.reset();
  });
}

void Channel::drain() {
  for (int slot = 0; slot < kFlights; ++slot) finish(slot);
  guarded([&] {
    parts_->stream->record(*parts_->mark);
    await([&] { return parts_->mark->is_reached(); });
  });
}

void Channel::gather(std::span<const std::byte> own, std::byte* all) {
  const Parts& parts = *parts_;
  std::byte* on_device = parts.messages->data();
  std::byte* on_host = parts.host_messages ? parts.host_messages->bytes().data() : on_device;
  const auto cross = [&](device::Stream* stream, std::byte* to, std::byte* from,
                         std::int64_t size) {
    if (stream == nullptr) return;
    guarded([&] {
      stream->copy(to, from, size);
      stream->synchronize();
    });
  };
  // A collective that could not be stopped may yet write to these buffers.
  if (failure_) std::rethrow_exception(failure_);

  for (std::int64_t done = 0; done < std::ssize(own); done += message_bytes_) {
    const std::int64_t bytes = std::min(message_bytes_, std::ssize(own) - done);
    std::memcpy(on_host, own.data() + done, bytes);
    cross(parts.up.get(), on_device, on_host, bytes);
    launch({Collective::all_gather, kSlots, on_device, on_device + message_bytes_, bytes, {}, {}});
    finish(kSlots);
    cross(parts.down.get(), on_host + message_bytes_, on_device + message_bytes_,
          bytes * place_.rank_count);
    for (int rank = 0; rank < place_.rank_count; ++rank) {
      std::memcpy(all + rank * own.size() + done, on_host + message_bytes_ + rank * bytes, bytes);
    }
  }
}

}  // namespace offstep::ranks
