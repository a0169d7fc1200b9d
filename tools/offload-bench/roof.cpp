#include "tools/offload-bench/roof.h"

#include <cstring>

#include "tools/offload-bench/over_pieces.h"

namespace offstep::bench {

Roof::Roof(Engine& engine, const std::byte* gradient) : engine_(engine), gradient_(gradient) {
  constexpr std::int64_t kNear = 256;
  constexpr std::int64_t kFar = 1024;
  int near_wins = 0;
  for (int round = 0; round < 3; ++round) near_wins += seconds_at(kNear) < seconds_at(kFar) ? 1 : 0;
  prefetch_bytes_ = near_wins >= 2 ? kNear : kFar;
}

// Moves the memory of each piece, as its update would.
double Roof::seconds_at(std::int64_t prefetch_bytes) const {
  const simd::Target& target = engine_.target();
  return seconds_over_pieces(engine_, [&](const Piece& piece) {
    const Tensor& tensor = *piece.tensor;
    const std::byte* incoming = gradient_ + tensor.spec.caller_offset(piece.first);
    const std::size_t bytes = piece.bytes();
    const bool copies = tensor.precision.streamed && tensor.spec.device == kHost;
    simd::UpdateSpans spans = piece.spans();
    if (!tensor.precision.streamed) spans.gradient = incoming;
    if (copies) std::memcpy(piece.host(kGradient), incoming, bytes);
    target.roof(spans, prefetch_bytes);
    if (copies) std::memcpy(piece.caller_weights(), spans.weights, bytes);
  });
}

std::int64_t update_bytes(const Precision& precision, Format dtype, std::int64_t element_count) {
  std::int64_t rewritten = size_of(dtype) * element_count;
  for (const Array array : {kMaster, kEma, kExpAvg, kExpAvgSq})
    rewritten += precision.array_bytes(array, element_count);
  return size_of(precision.gradient) * element_count + 2 * rewritten;
}

}  // namespace offstep::bench
