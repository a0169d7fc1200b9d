#include "lib/zero/exchange.h"

#include <algorithm>

namespace offstep::zero {

using ranks::Collective;
using ranks::CommStream;

Exchange::Exchange(CommStream& comm, Pipeline& pipeline, const Registry& tensors,
                   const Options& options)
    : comm_(comm),
      pipeline_(pipeline),
      tensors_(tensors),
      options_(options),
      row_bytes_(comm_row_bytes(options, comm.position().rank_count)) {}

std::vector<CommBucket> Exchange::plan(std::span<Tensor* const> tensors) const {
  std::vector<const TensorSpec*> specs;
  for (const Tensor* tensor : tensors) specs.push_back(&tensor->spec);
  std::vector<CommBucket> buckets;
  for (CommLayout& layout :
       plan_comm_buckets(specs, options_, comm_.position().rank_count, row_bytes_)) {
    buckets.push_back({std::move(layout)});
  }
  return buckets;
}

// Calls visit(rank, offset in the tensor, offset in the row, size), all in bytes.
template <class Visit>
void Exchange::for_each_row(const CommLayout& layout, const Segment& segment, Visit visit) const {
  const std::int64_t total = tensors_.at(segment.tensor).spec.total_elements;
  const std::int64_t size = size_of(layout.format);
  const int rank_count = comm_.position().rank_count;
  for (int rank = 0; rank < rank_count; ++rank) {
    const Range slice = slice_of(total, {rank, rank_count}, options_.slices_whole_blocks());
    const Range part = overlap(segment.in_slice, {0, slice.count});
    if (part.count == 0) break;
    visit(rank, (slice.first + part.first) * size, segment.in_row * size, part.count * size);
  }
}

// The padding stays as it is: it is summed with the rest, and then nobody reads it.
void Exchange::pack(const CommLayout& layout, const Segment& segment, int slot,
                    const std::byte* whole) {
  for_each_row(layout, segment, [&](int rank, auto in_tensor, auto in_row, auto bytes) {
    std::byte* to = comm_.rows(slot) + rank * layout.row_bytes() + in_row;
    if (whole != nullptr) {
      comm_.copy(to, whole + in_tensor, bytes);
    } else {
      comm_.zero(to, bytes);
    }
  });
}

void Exchange::unpack(const CommLayout& layout, int slot, std::optional<int> but_for_rank) {
  for (const Segment& segment : layout.segments) {
    std::byte* weights = tensors_.at(segment.tensor).spec.weights;
    for_each_row(layout, segment, [&](int rank, auto in_tensor, auto in_row, auto bytes) {
      if (rank == but_for_rank) return;
      comm_.copy(weights + in_tensor, comm_.rows(slot) + rank * layout.row_bytes() + in_row, bytes);
    });
  }
}

void Exchange::launch(CommBucket& bucket, const std::byte* reduced, void* caller_stream) {
  PieceSet& piece_set = bucket.piece_set;
  const Format format = bucket.layout.format;
  piece_set.pieces.clear();
  for (const Segment& segment : bucket.layout.segments) {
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

void Exchange::start_reducing(const CommLayout& layout, int slot) {
  for (const Segment& segment : layout.segments) {
    pack(layout, segment, slot, tensors_.at(segment.tensor).given.gradient);
  }
  comm_.start(Collective::reduce_scatter, slot, layout);
}

// In host memory, packing costs more than a few more collectives do, and takes the workers' cores.
bool Exchange::is_gathered_in_place(const CommLayout& layout) const {
  constexpr std::int64_t kLeastMeanBytes = std::int64_t{512} << 10;
  return comm_.device() == kHost &&
         layout.row_bytes() >= kLeastMeanBytes * std::ssize(layout.segments);
}

void Exchange::start_gathering(const CommLayout& layout, int slot) {
  const bool in_place = is_gathered_in_place(layout);
  for (const Segment& segment : layout.segments) {
    std::byte* weights = tensors_.at(segment.tensor).spec.weights;
    for_each_row(layout, segment, [&](int rank, auto in_tensor, auto in_row, auto bytes) {
      if (in_place) {
        comm_.start_broadcast(weights + in_tensor, bytes, rank);
      } else if (rank == comm_.position().rank) {
        comm_.copy(comm_.own_row(slot) + in_row, weights + in_tensor, bytes);
      }
    });
  }
  if (!in_place) comm_.start(Collective::all_gather, slot, layout);
}

void Exchange::run(std::span<Tensor* const> tensors, bool reduces, void* caller_stream) {
  if (tensors.empty()) return;
  Progress& progress = pipeline_.progress();
  const bool updates = tensors.front()->pass.work == Work::update;
  std::size_t launched = 0;

  // In each turn one comm bucket is packed and reduced, three are with the workers, and one is
  // gathered and unpacked. A comm bucket keeps its slot throughout.
  const auto at = [&](std::int64_t place, auto stage) {
    if (place < 0 || place >= std::ssize(buckets_)) return;
    stage(buckets_[place], static_cast<int>(place % CommStream::kSlots));
  };
  const auto reduce = [&](CommBucket& bucket, int slot) { start_reducing(bucket.layout, slot); };
  const auto work = [&](CommBucket& bucket, int slot) {
    comm_.finish(slot);  // the workers must not read a gradient that is still being reduced
    launch(bucket, reduces ? comm_.own_row(slot) : nullptr, caller_stream);
    ++launched;
  };
  const auto gather = [&](CommBucket& bucket, int slot) {
    // The workers may still be reading the slot, or writing the weights.
    progress.wait_finished(bucket.piece_set);
    if (updates) start_gathering(bucket.layout, slot);
  };
  const auto deliver = [&](CommBucket& bucket, int slot) {
    comm_.finish(slot);  // the weights must have been gathered before they are unpacked
    if (updates && !is_gathered_in_place(bucket.layout))
      unpack(bucket.layout, slot, comm_.position().rank);
  };

  try {
    if (!std::ranges::equal(tensors, planned_)) {
      buckets_ = plan(tensors);
      planned_.assign(tensors.begin(), tensors.end());
    }
    for (Tensor* tensor : tensors) {
      if (reduces) tensor->pass.gradient = nullptr;
      progress.begin_pass(*tensor);
    }
    const std::int64_t count = std::ssize(buckets_);
    for (std::int64_t place = 0; place < count && !reduces; ++place) at(place, work);
    for (std::int64_t turn = 0; turn < count + CommStream::kSlots - 1; ++turn) {
      if (reduces) {
        at(turn, reduce);
        at(turn - 1, work);
      }
      at(turn - (CommStream::kSlots - 2), gather);
      at(turn - (CommStream::kSlots - 1), deliver);
    }
    comm_.drain();  // the caller may use its weights as soon as this returns
  } catch (const std::exception& error) {
    if (updates && launched < buckets_.size()) progress.abandon_update();
    comm_.abandon(error);
    progress.quiesce();  // the caller may free its tensors once it sees the error
    throw;
  }
}

void Exchange::broadcast(std::span<Tensor* const> tensors, void* caller_stream) {
  const bool sends = comm_.position().rank == 0;
  comm_.or_abandon([&] {
    comm_.follow(caller_stream);
    for (const CommBucket& bucket : plan(tensors)) {
      const CommLayout& layout = bucket.layout;
      for (const Segment& segment : layout.segments) {
        if (sends) pack(layout, segment, 0, tensors_.at(segment.tensor).spec.weights);
      }
      comm_.start(Collective::broadcast, 0, layout);
      comm_.finish(0);  // the weights must have arrived before they are unpacked
      if (!sends) unpack(layout, 0, std::nullopt);
    }
    comm_.drain();  // the caller may use its weights as soon as this returns
  });
}

}  // namespace offstep::zero
