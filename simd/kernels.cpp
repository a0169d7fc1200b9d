// Feeds spans of any length to the vector loops: ragged ends go through a zero-padded block, so
// they get the same arithmetic as the rest.
#include "simd/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace offstep::simd {
namespace {

// Flushes denormals while it lives: they can cost a hundred cycles each, and moments decay to them.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(kMode); }
  ~FlushDenormals() { write(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  // kMode also rounds to nearest and masks every trap, whatever the thread inherited.
#if defined(__x86_64__)
  using Mode = unsigned;
  static constexpr Mode kMode = 0x9FC0;
  static Mode read() {
    return _mm_getcsr();
  }
  static void write(Mode mode) {
    _mm_setcsr(mode);
  }
#elif defined(__aarch64__)
  using Mode = std::uint64_t;
  static constexpr Mode kMode = Mode{1} << 24;
  static Mode read() {
    Mode mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Mode mode) {
    asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }
#else
#error "offstep runs on x86-64 and aarch64"
#endif
  Mode saved_;
};

// Elements [first, first + count) of a span; they sit `padding` elements into their block.
struct Part {
  std::int64_t first, count, padding;
  bool whole_blocks() const { return count % kBlockElements == 0; }
  std::int64_t padded_count() const { return whole_blocks() ? count : kBlockElements; }
};

template <class Visit>
void for_each_part(std::int64_t first_element, std::int64_t element_count, Visit visit) {
  const std::int64_t padding = first_element % kBlockElements;
  const std::int64_t head = padding == 0 ? 0 : std::min(element_count, kBlockElements - padding);
  const std::int64_t body = (element_count - head) / kBlockElements * kBlockElements;
  for (const Part& part : {Part{0, head, padding}, Part{head, body, 0},
                           Part{head + body, element_count - head - body, 0}}) {
    if (part.count > 0) visit(part);
  }
}

// One array's share of a part as whole blocks: the memory itself, or a padded copy, which is
// written back unless Byte is const.
template <class Byte>
class Blocks {
 public:
  Blocks(Byte* array, std::int64_t element_bytes, const Part& part) {
    if (array == nullptr) return;
    data_ = array + part.first * element_bytes;
    if (part.whole_blocks()) return;
    original_ = data_;
    inside_ = copy_.data() + part.padding * element_bytes;
    bytes_ = static_cast<std::size_t>(part.count * element_bytes);
    std::fill_n(copy_.begin(), kBlockElements * element_bytes, std::byte{0});
    std::memcpy(inside_, original_, bytes_);
    data_ = copy_.data();
  }
  ~Blocks() {
    if constexpr (!std::is_const_v<Byte>) {
      if (original_ != nullptr) std::memcpy(original_, inside_, bytes_);
    }
  }
  Blocks(const Blocks&) = delete;
  Blocks& operator=(const Blocks&) = delete;

  Byte* data() const { return data_; }

 private:
  alignas(64) std::array<std::byte, kBlockElements * 4> copy_;
  Byte* data_ = nullptr;
  Byte* original_ = nullptr;
  std::byte* inside_ = nullptr;
  std::size_t bytes_ = 0;
};

bool is_unstarted(const UpdateSpans& spans) {
  float first = 0;
  if (spans.ema != nullptr && spans.element_count > 0) std::memcpy(&first, spans.ema, sizeof first);
  return std::isnan(first);
}

NoiseSource advanced(NoiseSource noise, const Part& part) {
  return {noise.key, noise.first_element + part.first - part.padding};
}

}  // namespace

void adamw(const Target& target, const StepScalars& scalars, const UpdateSpans& spans,
           NoiseSource noise) {
  const FlushDenormals mode;
  const std::int64_t weight_bytes = spans.weight_format == WeightFormat::fp32 ? 4 : 2;
  const std::int64_t moment_bytes = size_of(spans.moment_format);
  // int8's blocks start where the span does, since a scale cannot be shared with another rank.
  const std::int64_t offset = noise.first_element % kBlockElements;
  if (spans.moment_format == Format::int8 && offset != 0) {
    noise = {chain(noise.key, offset), noise.first_element - offset};
  }
  const bool starts_ema = is_unstarted(spans);
  for_each_part(noise.first_element, spans.element_count, [&](const Part& part) {
    const Blocks weights(spans.weights, weight_bytes, part);
    const Blocks master(spans.master, 2, part);
    const Blocks gradient(spans.gradient, size_of(spans.gradient_format), part);
    const Blocks exp_avg(spans.exp_avg, moment_bytes, part);
    const Blocks exp_avg_sq(spans.exp_avg_sq, moment_bytes, part);
    const Blocks max_exp_avg_sq(spans.max_exp_avg_sq, moment_bytes, part);
    auto scales = spans.scales;
    for (std::byte*& scale : scales) scale += scale != nullptr ? part.first / kBlockElements : 0;
    const Blocks ema(spans.ema, sizeof(float), part);
    const UpdateSpans blocks{spans.weight_format,
                             spans.gradient_format,
                             spans.moment_format,
                             weights.data(),
                             master.data(),
                             gradient.data(),
                             exp_avg.data(),
                             exp_avg_sq.data(),
                             max_exp_avg_sq.data(),
                             part.padded_count(),
                             scales,
                             ema.data(),
                             spans.ema_gain};
    if (starts_ema) {
      std::memset(blocks.ema, 0, blocks.element_count * sizeof(float));
      target.average(blocks, 1);
    }
    target.adamw(scalars, blocks, advanced(noise, part));
  });
}

double accumulate(const Target& target, const SumSpans& spans, float kept, NoiseSource noise) {
  const FlushDenormals mode;
  double squares = 0;
  for_each_part(noise.first_element, spans.element_count, [&](const Part& part) {
    const Blocks sum(spans.sum, size_of(spans.sum_format), part);
    const Blocks gradient(spans.gradient, size_of(spans.gradient_format), part);
    squares += target.accumulate(
        {spans.sum_format, spans.gradient_format, sum.data(), gradient.data(), part.padded_count()},
        kept, advanced(noise, part));
  });
  // A norm's blocks start where the span does, and the order of its sums decides its last bits.
  if (noise.first_element % kBlockElements == 0) return squares;
  return sum_squares(target, spans.sum_format, spans.sum, spans.element_count);
}

void scale(const Target& target, Format format, std::byte* values, std::int64_t element_count,
           float factor) {
  const FlushDenormals mode;
  for_each_part(0, element_count, [&](const Part& part) {
    const Blocks blocks(values, size_of(format), part);
    target.scale(format, blocks.data(), part.padded_count(), factor);
  });
}

double sum_squares(const Target& target, Format format, const std::byte* values,
                   std::int64_t element_count) {
  const FlushDenormals mode;
  double total = 0;
  for_each_part(0, element_count, [&](const Part& part) {
    const Blocks blocks(values, size_of(format), part);
    total += target.sum_squares(format, blocks.data(), part.padded_count());
  });
  return total;
}

}  // namespace offstep::simd
