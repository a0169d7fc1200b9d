#include "lib/zero/exchange.h"

#include <algorithm>

namespace offstep::zero {

using ranks::Channel;
using ranks::Collective;

Exchange::Exchange(Channel& channel, Pipeline& pipeline, const Registry& tensors,
                   const Options& options)
    : channel_(channel),
      pipeline_(pipeline),
      tensors_(tensors),
      options_(options),
      row_bytes_(parcel_row_bytes(options, channel.place().rank_count)) {}

std::vector<Shipment> Exchange::plan(std::span<Tensor* const> tensors) const {
  std::vector<const TensorSpec*> specs;
  for (const Tensor* tensor : tensors) specs.push_back(&tensor->spec);
  std::vector<Shipment> shipments;
  for (Parcel& parcel : plan_parcels(specs, options_, channel_.place().rank_count, row_bytes_)) {
    shipments.push_back({std::move(parcel)});
  }
  return shipments;
}

// Calls visit(rank, offset in the tensor, offset in the row, size), all in bytes.
template <class Visit>
void Exchange::for_each_row(const Parcel& parcel, const Segment& segment, Visit visit) const {
  const std::int64_t total = tensors_.at(segment.tensor).spec.total_elements;
  const std::int64_t size = size_of(parcel.format);
  const int rank_count = channel_.place().rank_count;
  for (int rank = 0; rank < rank_count; ++rank) {
    const Range slice = slice_of(total, {rank, rank_count}, options_.slices_whole_blocks());
    const Range part = overlap(segment.in_slice, {0, slice.count});
    if (part.count == 0) break;
    visit(rank, (slice.first + part.first) * size, segment.in_row * size, part.count * size);
  }
}

// The padding stays as it is: it is summed with the rest, and then nobody reads it.
void Exchange::pack(const Parcel& parcel, const Segment& segment, int slot,
                    const std::byte* whole) {
  for_each_row(parcel, segment, [&](int rank, auto in_tensor, auto in_row, auto bytes) {
    std::byte* to = channel_.rows(slot) + rank * parcel.row_bytes() + in_row;
    if (whole != nullptr) {
      channel_.copy(to, whole + in_tensor, bytes);
    } else {
      channel_.zero(to, bytes);
    }
  });
}

void Exchange::unpack(const Parcel& parcel, int slot, std::optional<int> but_for_rank) {
  for (const Segment& segment : parcel.segments) {
    std::byte* weights = tensors_.at(segment.tensor).spec.weights;
    for_each_row(parcel, segment, [&](int rank, auto in_tensor, auto in_row, auto bytes) {
      if (rank == but_for_rank) return;
      channel_.copy(weights + in_tensor, channel_.rows(slot) + rank * parcel.row_bytes() + in_row,
                    bytes);
    });
  }
}

void Exchange::launch(Shipment& shipment, const std::byte* reduced, void* caller_stream) {
  PieceSet& piece_set = shipment.piece_set;
  const Format format = shipment.parcel.format;
  piece_set.pieces.clear();
  for (const Segment& segment : shipment.parcel.segments) {
    const std::vector<Piece>& pieces = tensors_.at(segment.tensor).pieces;
    auto piece = std::ranges::lower_bound(pieces, segment.in_slice.first, {}, &Piece::first);
    for (; piece != pieces.end() && piece->first < segment.in_slice.end(); ++piece) {
      Piece& copy = piece_set.pieces.emplace_back(*piece);
      copy.piece_set = &piece_set;
      const std::int64_t in_row = segment.in_row + piece->first - segment.in_slice.first;
      if (reduced != nullptr) copy.reduced = reduced + in_row * size_of(format);
    }
  }
  pipeline_.launch(piece_set, caller_stream);
}

void Exchange::start_reducing(const Parcel& parcel, int slot) {
  for (const Segment& segment : parcel.segments) {
    pack(parcel, segment, slot, tensors_.at(segment.tensor).given.gradient);
  }
  channel_.start(Collective::reduce_scatter, slot, parcel);
}

// In host memory, packing costs more than a few more collectives do, and takes the workers' cores.
bool Exchange::is_gathered_in_place(const Parcel& parcel) const {
  constexpr std::int64_t kLeastMeanBytes = std::int64_t{512} << 10;
  return channel_.device() == kHost &&
         parcel.row_bytes() >= kLeastMeanBytes * std::ssize(parcel.segments);
}

void Exchange::start_gathering(const Parcel& parcel, int slot) {
  const bool in_place = is_gathered_in_place(parcel);
  for (const Segment& segment : parcel.segments) {
    std::byte* weights = tensors_.at(segment.tensor).spec.weights;
    for_each_row(parcel, segment, [&](int rank, auto in_tensor, auto in_row, auto bytes) {
      if (in_place) {
        channel_.start_broadcast(weights + in_tensor, bytes, rank);
      } else if (rank == channel_.place().rank) {
        channel_.copy(channel_.own_row(slot) + in_row, weights + in_tensor, bytes);
      }
    });
  }
  if (!in_place) channel_.start(Collective::all_gather, slot, parcel);
}

void Exchange::run(std::span<Tensor* const> tensors, bool reduces, void* caller_stream) {
  if (tensors.empty()) return;
  Progress& progress = pipeline_.progress();
  const bool updates = tensors.front()->pass.work == Work::update;
  std::size_t launched = 0;

  // In each turn one parcel is packed and reduced, three are with the workers, and one is gathered
  // and unpacked. A parcel keeps its slot throughout.
  const auto at = [&](std::int64_t place, auto stage) {
    if (place < 0 || place >= std::ssize(shipments_)) return;
    stage(shipments_[place], static_cast<int>(place % Channel::kSlots));
  };
  const auto reduce = [&](Shipment& shipment, int slot) { start_reducing(shipment.parcel, slot); };
  const auto work = [&](Shipment& shipment, int slot) {
    channel_.finish(slot);
    launch(shipment, reduces ? channel_.own_row(slot) : nullptr, caller_stream);
    ++launched;
  };
  const auto gather = [&](Shipment& shipment, int slot) {
    // The workers may still be reading the slot, or writing the weights.
    progress.wait_finished(shipment.piece_set);
    if (updates) start_gathering(shipment.parcel, slot);
  };
  const auto deliver = [&](Shipment& shipment, int slot) {
    channel_.finish(slot);
    if (updates && !is_gathered_in_place(shipment.parcel))
      unpack(shipment.parcel, slot, channel_.place().rank);
  };

  try {
    if (!std::ranges::equal(tensors, planned_)) {
      shipments_ = plan(tensors);
      planned_.assign(tensors.begin(), tensors.end());
    }
    for (Tensor* tensor : tensors) {
      if (reduces) tensor->pass.gradient = nullptr;
      progress.begin_pass(*tensor);
    }
    const std::int64_t count = std::ssize(shipments_);
    for (std::int64_t place = 0; place < count && !reduces; ++place) at(place, work);
    for (std::int64_t turn = 0; turn < count + Channel::kSlots - 1; ++turn) {
      if (reduces) {
        at(turn, reduce);
        at(turn - 1, work);
      }
      at(turn - (Channel::kSlots - 2), gather);
      at(turn - (Channel::kSlots - 1), deliver);
    }
    channel_.drain();
  } catch (const std::exception& error) {
    if (updates && launched < shipments_.size()) progress.abandon_update();
    channel_.abandon(error);
    progress.quiesce();
    throw;
  }
}

void Exchange::broadcast(std::span<Tensor* const> tensors, void* caller_stream) {
  const bool sends = channel_.place().rank == 0;
  channel_.or_abandon([&] {
    channel_.follow(caller_stream);
    for (const Shipment& shipment : plan(tensors)) {
      const Parcel& parcel = shipment.parcel;
      for (const Segment& segment : parcel.segments) {
        if (sends) pack(parcel, segment, 0, tensors_.at(segment.tensor).spec.weights);
      }
      channel_.start(Collective::broadcast, 0, parcel);
      channel_.finish(0);
      if (!sends) unpack(parcel, 0, std::nullopt);
    }
    channel_.drain();
  });
}

}  // namespace offstep::zero
