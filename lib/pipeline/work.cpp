#include "lib/pipeline/work.h"

#include <algorithm>
#include <cstring>

#include "lib/base/numbers.h"

namespace offstep {
namespace {

// Holds a gradient's run of simd::kNormElements between two kernels, in the cache.
using Scratch = std::array<std::byte, simd::kNormElements * sizeof(float)>;

// Some of a gradient's values, which may be the caller's, a slot's, the sum's or a Scratch's.
struct Values {
  const std::byte* data;
  Format format;
  Values from(std::int64_t element) const { return {data + element * size_of(format), format}; }
};

template <class Visit>
void for_each_run(const Piece& piece, Visit visit) {
  for (std::int64_t at = 0; at < piece.count; at += simd::kNormElements) {
    Piece run = piece;
    run.first += at;
    run.count = std::min(simd::kNormElements, piece.count - at);
    visit(run, at);
  }
}

void clear(const Piece& piece, Array array) {
  if (std::byte* data = piece.host(array)) {
    std::fill_n(data, piece.count * piece.tensor->precision.element_bytes[array],
                fresh_byte(array));
  }
  if (std::byte* scales = piece.scales(array)) {
    std::memset(scales, 0, divide_up(piece.count, simd::kBlockElements));
  }
}

simd::NoiseSource noise_of(const Piece& piece, std::uint64_t key) {
  return {key, piece.tensor->spec.first_element + piece.first};
}

Values arrived(const Piece& piece, const std::byte* staged) {
  return {staged != nullptr ? staged : piece.incoming_gradient(), piece.tensor->spec.format};
}

// The host's array if that holds the gradient, or else wherever it has arrived.
Values gradient_of(const Piece& piece, const std::byte* staged) {
  const std::byte* kept = piece.host(kGradient);
  if (kept == nullptr || piece.tensor->pass.passes_through) return arrived(piece, staged);
  return {kept, piece.tensor->precision.gradient};
}

double& squares_of(const Piece& run) {
  return run.tensor->block_squares[run.first / simd::kNormElements];
}

void measure(const simd::Target& target, const Piece& piece, Values gradient) {
  for_each_run(piece, [&](const Piece& run, std::int64_t at) {
    squares_of(run) = simd::sum_squares(target, gradient.format, gradient.from(at).data, run.count);
  });
}

// Returns the new sum's squares.
double add_run(const simd::Target& target, const Piece& run, std::byte* sum, Values addend) {
  const Tensor& tensor = *run.tensor;
  return simd::accumulate(target,
                          {tensor.precision.gradient, addend.format, sum, addend.data, run.count},
                          tensor.pass.kept, noise_of(run, tensor.pass.sum_noise_key));
}

void accumulate(const simd::Target& target, const Piece& piece, Values addend) {
  for_each_run(piece, [&](const Piece& run, std::int64_t at) {
    const double squares = add_run(target, run, run.host(kGradient), addend.from(at));
    if (piece.tensor->pass.measure) squares_of(run) = squares;
  });
}

void update(const simd::Target& target, const Piece& piece, Values gradient) {
  const PassPlan& pass = piece.tensor->pass;
  simd::UpdateSpans spans = piece.spans();
  spans.gradient = gradient.data;
  spans.gradient_format = gradient.format;
  simd::adamw(target, pass.scalars, spans, noise_of(piece, pass.noise_key));
}

// The whole sum exists only in the cache, which saves writing it to memory and reading it again.
void add_and_update(const simd::Target& target, const Piece& piece, Values addend) {
  const Format format = piece.tensor->precision.gradient;
  alignas(64) Scratch sum;
  for_each_run(piece, [&](const Piece& run, std::int64_t at) {
    std::memcpy(sum.data(), run.host(kGradient), run.count * size_of(format));
    squares_of(run) = add_run(target, run, sum.data(), addend.from(at));
    update(target, run, {sum.data(), format});
  });
}

// A run's gradient fills that run's first moments, and goes on in its second.
template <class Visit>
void for_each_stashed_part(const Piece& run, Visit visit) {
  const std::int64_t room = run.count * run.tensor->precision.element_bytes[kExpAvg];
  visit(run.host(kExpAvg), 0, std::min(room, run.bytes()));
  if (run.bytes() > room) visit(run.host(kExpAvgSq), room, run.bytes() - room);
}

void stash(const Piece& piece, Values gradient) {
  for_each_run(piece, [&](const Piece& run, std::int64_t at) {
    for_each_stashed_part(run, [&](std::byte* moments, std::int64_t offset, std::int64_t bytes) {
      std::memcpy(moments, gradient.from(at).data + offset, bytes);
    });
  });
}

void update_from_stash(const simd::Target& target, const Piece& piece) {
  alignas(64) Scratch gradient;
  for_each_run(piece, [&](const Piece& run, std::int64_t /*at*/) {
    for_each_stashed_part(run, [&](std::byte* moments, std::int64_t offset, std::int64_t bytes) {
      std::memcpy(gradient.data() + offset, moments, bytes);
      std::memset(moments, 0, bytes);
    });
    update(target, run, {gradient.data(), piece.tensor->spec.format});
  });
}

}  // namespace

void work_on(const simd::Target& target, const Piece& piece, Work work, const std::byte* staged) {
  const PassPlan& pass = piece.tensor->pass;
  switch (work) {
    case Work::clear:
      for (std::size_t array = 0; array < kArrayCount; ++array) {
        if (pass.cleared[array]) clear(piece, Array{array});
      }
      break;
    case Work::measure: break;
    case Work::accumulate: return accumulate(target, piece, arrived(piece, staged));
    case Work::stash: stash(piece, arrived(piece, staged)); break;
    case Work::update:
      if (piece.tensor->spec.external) break;
      if (pass.adds) return add_and_update(target, piece, arrived(piece, staged));
      if (pass.stashed) return update_from_stash(target, piece);
      if (pass.cleared[kGradient]) clear(piece, kGradient);
      update(target, piece, gradient_of(piece, staged));
      break;
  }
  // The norm is taken last, while the piece is still in the cache.
  if (pass.measure) measure(target, piece, gradient_of(piece, staged));
}

bool can_stash(const Tensor& tensor) {
  const auto is_zero = [&](Array array) {
    const std::byte* data = tensor.arrays[array];
    const std::int64_t bytes = tensor.spec.element_count * tensor.precision.element_bytes[array];
    return bytes == 0 || (*data == std::byte{0} && std::memcmp(data, data + 1, bytes - 1) == 0);
  };
  return !tensor.spec.external &&
         size_of(tensor.spec.format) <= 2 * size_of(tensor.precision.moments) && is_zero(kExpAvg) &&
         is_zero(kExpAvgSq);
}

}  // namespace offstep
