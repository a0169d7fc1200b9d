#include "lib/pipeline/lane.h"

namespace offstep {

std::size_t bucket_length(std::span<const Piece> pieces, std::int64_t bucket_bytes) {
  const Piece& first = pieces.front();
  std::size_t length = 0;
  for (const Piece& piece : pieces) {
    bucket_bytes -= piece.count * size_of(piece.tensor->spec.format);
    const bool fits =
        bucket_bytes >= 0 && piece.node == first.node && piece.tensor->lane == first.tensor->lane;
    const Work work = first.tensor->orders.work;
    const bool belongs = piece.tensor == first.tensor ||
                         (piece.tensor->orders.work == work && work != Work::accumulate);
    if (length > 0 && !(fits && belongs)) break;
    ++length;
  }
  return length;
}

void Bucket::run(std::int64_t task) noexcept {
  if (task == 0) lane->progress_.begin_stage(*this);
  work_on(lane->target_, pieces[task], staged(pieces[task]));
}

void Bucket::finish() noexcept {
  lane->progress_.worked(*this);
  if (lane->link_) {
    lane->link_->send_up(*this);
  } else {
    lane->progress_.finished(*this);
  }
}

Lane::Lane(std::unique_ptr<Link> link, std::int64_t bucket_bytes, const simd::Target& target,
           host::Pool& pool, Progress& progress)
    : link_(std::move(link)),
      bucket_bytes_(bucket_bytes),
      target_(target),
      pool_(pool),
      progress_(progress) {}

void Lane::make_room_for(const Tensor& tensor) {
  const bool staged = link_ && link_->slot_bytes() > 0;
  const std::int64_t limit = staged ? std::min(link_->slot_bytes(), bucket_bytes_) : bucket_bytes_;
  for (std::span rest(tensor.pieces); !rest.empty();
       rest = rest.subspan(bucket_length(rest, limit))) {
    auto bucket = std::make_unique<Bucket>();
    bucket->lane = this;
    if (link_) link_->equip(*bucket);
    pool_.reserve(1);
    buckets_.push_back(std::move(bucket));
  }
  model_bytes += tensor.spec.bytes();
  state_bytes += tensor.precision.bytes_for(tensor.spec.element_count);
}

std::size_t Lane::submit(std::span<const Piece> pieces, void* caller_stream) {
  Bucket& bucket = *buckets_[next_++ % buckets_.size()];
  progress_.acquire(bucket);
  const bool staged = link_ && pieces.front().tensor->orders.work == Work::accumulate;
  const std::size_t length = bucket_length(pieces, staged ? link_->slot_bytes() : bucket_bytes_);
  bucket.pieces = pieces.first(length);
  if (link_) {
    link_->send_down(bucket, caller_stream);
  } else {
    pool_.submit(bucket.node(), bucket);
  }
  return length;
}

}  // namespace offstep
