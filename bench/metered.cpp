// Charges the bytes of each CPU kernel to the simulated host's memory bandwidth. The linker puts
// these functions in front of the kernels (--wrap), in a copy of the library for iteration.py.
#include <pthread.h>

#include <utility>

#include "simd/int8.h"
#include "test/cuda_double/traffic.h"

namespace offstep::simd {

// meson.build defines the kernels' linker names.
decltype(adamw) real_adamw asm("__real_" ADAMW_SYMBOL), metered_adamw asm("__wrap_" ADAMW_SYMBOL);
decltype(accumulate) real_accumulate asm("__real_" ACCUMULATE_SYMBOL), metered_accumulate
    asm("__wrap_" ACCUMULATE_SYMBOL);
decltype(sum_squares) real_sum_squares asm("__real_" SUM_SQUARES_SYMBOL), metered_sum_squares
    asm("__wrap_" SUM_SQUARES_SYMBOL);

namespace {

using cuda_double::Access;

bool is_on_own_stack(const std::byte* data) {
  thread_local const auto stack = [] {
    pthread_attr_t attributes;
    void* start = nullptr;
    std::size_t bytes = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
      pthread_attr_getstack(&attributes, &start, &bytes);
      pthread_attr_destroy(&attributes);
    }
    return std::pair(static_cast<const std::byte*>(start), bytes);
  }();
  return data >= stack.first && data < stack.first + stack.second;
}

// Scratch on the stack never leaves the cache.
void charge(std::vector<Access> pass) {
  std::erase_if(pass, [](const Access& x) { return x.data == nullptr || is_on_own_stack(x.data); });
  if (!pass.empty()) cuda_double::pass_over(pass);
}

Access read(const std::byte* data, Format format, std::int64_t element_count) {
  return {data, static_cast<std::size_t>(element_count * size_of(format)), false};
}

Access rewritten(const std::byte* data, Format format, std::int64_t element_count) {
  return {data, read(data, format, element_count).bytes, true};
}

}  // namespace

void metered_adamw(const Target& target, const StepScalars& scalars, const UpdateSpans& spans,
                   NoiseSource noise) {
  real_adamw(target, scalars, spans, noise);
  const std::int64_t count = spans.element_count;
  const Format weights = spans.weight_format == WeightFormat::fp32 ? Format::fp32 : Format::bf16;
  std::vector pass = {
      read(spans.gradient, spans.gradient_format, count), rewritten(spans.weights, weights, count),
      rewritten(spans.master, Format::bf16, count), rewritten(spans.ema, Format::fp32, count)};
  for (const std::byte* moment : {spans.exp_avg, spans.exp_avg_sq, spans.max_exp_avg_sq})
    pass.push_back(rewritten(moment, spans.moment_format, count));
  for (const std::byte* scales : spans.scales)
    pass.push_back(rewritten(scales, Format::int8, int8_bytes(count) - count));
  charge(std::move(pass));
}

double metered_accumulate(const Target& target, const SumSpans& spans, float kept,
                          NoiseSource noise) {
  const double squares = real_accumulate(target, spans, kept, noise);
  // A sum on the stack has just been copied from the host's, by no kernel. Its address is not known
  // here, so one that nothing else has stands for it.
  constexpr std::int64_t kBeyondAnyMemory = std::int64_t{1} << 50;
  const std::byte* original =
      is_on_own_stack(spans.sum) ? spans.gradient + kBeyondAnyMemory : nullptr;
  charge({read(spans.gradient, spans.gradient_format, spans.element_count),
          read(original, spans.sum_format, spans.element_count),
          rewritten(spans.sum, spans.sum_format, spans.element_count)});
  return squares;
}

double metered_sum_squares(const Target& target, Format format, const std::byte* values,
                           std::int64_t element_count) {
  const double squares = real_sum_squares(target, format, values, element_count);
  charge({read(values, format, element_count)});
  return squares;
}

}  // namespace offstep::simd
