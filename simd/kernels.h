// Pure functions over spans. Every instruction set gives the same bits: no product is fused
// unless it is exact, no estimate comes from the hardware, and no result depends on the vector
// width. Only a NaN's sign and payload may differ, and on aarch64, whether a result that rounds up
// to the least normal number is flushed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace offstep::simd {

// int8 is for moments alone; simd/int8.h describes it.
enum class Format { bf16, fp16, fp32, int8 };

constexpr std::int64_t size_of(Format format) {
  if (format == Format::int8) return 1;
  return format == Format::fp32 ? 4 : 2;
}

constexpr const char* name_of(Format format) {
  constexpr std::array kNames = {"bf16", "fp16", "fp32", "int8"};
  return kNames.at(static_cast<std::size_t>(format));
}

enum class WeightFormat {
  bf16,        // rounded stochastically
  bf16_split,  // the weight and a signed 16-bit remainder make a master weight
  fp16_split,
  fp32,
};

// The vector loops take whole blocks, which start at multiples of this in the unsharded tensor.
inline constexpr std::int64_t kBlockElements = 256;
inline constexpr std::int64_t kLineElements = 32;  // bf16 values in a cache line
inline constexpr std::int64_t kRowElements = 64;   // int8 values in one
// Norms are summed over runs of this many elements, however the work is shared out.
inline constexpr std::int64_t kNormElements = 8192;

// Names the random bits of a span: the same key and element index always give the same bits.
struct NoiseSource {
  std::uint64_t key = 0;
  std::int64_t first_element = 0;
};

// SplitMix64's finalizer.
constexpr std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// Chains a value into a key. XORing two hashes instead would cancel where the values coincide.
constexpr std::uint64_t chain(std::uint64_t key, std::uint64_t value) {
  return mix(key + (value + 1) * 0x9E3779B97F4A7C15);
}

// `micro_batch` is 0 for the update, and counts from 1 for gradient sums.
constexpr std::uint64_t noise_key(std::uint64_t seed, std::int64_t tensor, std::int64_t step,
                                  std::int64_t micro_batch) {
  std::uint64_t key = chain(0, seed);
  for (const std::int64_t part : {tensor, step, micro_batch}) {
    key = chain(key, static_cast<std::uint64_t>(part));
  }
  return key;
}

// AdamW's constants, with the gradient's scale, its sign and both bias corrections folded in.
struct StepScalars {
  float beta1, gain1;       // m = beta1 m + gain1 g
  float beta2, root_gain2;  // v = beta2 v + (root_gain2 g)^2
  float decay, step_size;   // w = decay w - step_size m / (sqrt(v) + eps)
  float eps;
  // Adam's L2 decay. Unless l2 is 0, g first becomes l2_scale g + l2 w.
  float l2 = 0, l2_scale = 1;
};

// The arrays that one call of adamw() reads and writes.
struct UpdateSpans {
  WeightFormat weight_format;
  Format gradient_format;  // the weights' own, or fp32 where there are master weights
  Format moment_format;    // any but fp16; always fp32 for fp16 weights
  std::byte* weights;
  std::byte* master;  // the remainders; null in the other formats
  const std::byte* gradient;
  std::byte* exp_avg;
  std::byte* exp_avg_sq;
  std::byte* max_exp_avg_sq;  // null without amsgrad
  std::int64_t element_count;
  // Of int8 moments, in the order above: a byte for each block, from the span's first element.
  std::array<std::byte*, 3> scales = {};
  std::byte* ema = nullptr;  // fp32, if it is kept. A span that begins with NaN starts from w
  float ema_gain = 0;        // ema += ema_gain (w - ema), with the weight as it is stored
};

// An average whose bytes are all this has not started.
inline constexpr std::byte kUnstartedEma{0xFF};

// The arrays that one call of accumulate() reads and writes.
struct SumSpans {
  Format sum_format;  // fp32, or bf16 for bf16 gradients
  Format gradient_format;
  std::byte* sum;
  const std::byte* gradient;
  std::int64_t element_count;
};

// The vector loops of one instruction set. They take whole blocks; the functions below pad.
struct Target {
  std::string_view name;
  void (*adamw)(const StepScalars&, const UpdateSpans&, NoiseSource);
  double (*accumulate)(const SumSpans&, float kept, NoiseSource);
  void (*scale)(Format, std::byte*, std::int64_t element_count, float factor);
  double (*sum_squares)(Format, const std::byte*, std::int64_t element_count);
  // memcpy, for memory that will not be read soon: it goes round the caches. Takes any length.
  void (*copy_far)(std::byte* to, const std::byte* from, std::size_t bytes);
  // The memory traffic of an update, and none of its arithmetic. Changes nothing. Knows of no
  // amsgrad, and no gradient of another type than the weights'.
  void (*roof)(const UpdateSpans&, std::int64_t prefetch_bytes);
  void (*average)(const UpdateSpans&, float gain);
};

// What this CPU can run, best first. Never empty.
std::vector<Target> supported_targets();

// The best target no wider than `cap` (empty: no cap). Throws std::invalid_argument on a name
// that is no instruction set of this architecture.
Target choose_target(std::string_view cap);

// These take any length and any alignment, and flush denormals to zero while they run.
void adamw(const Target& target, const StepScalars& scalars, const UpdateSpans& spans,
           NoiseSource noise);

// sum = kept * sum + gradient. With kept == 0 the old sum is not used, so it may hold anything.
// Returns what sum_squares() would for the new sum.
double accumulate(const Target& target, const SumSpans& spans, float kept, NoiseSource noise);

// Multiplies in place, and rounds to nearest. For bf16 the factor must be a power of two.
void scale(const Target& target, Format format, std::byte* values, std::int64_t element_count,
           float factor);

// Finite exactly when every element is.
double sum_squares(const Target& target, Format format, const std::byte* values,
                   std::int64_t element_count);

}  // namespace offstep::simd
