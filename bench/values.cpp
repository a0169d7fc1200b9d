// Times each kernel on unusual values, as a multiple of its time on ordinary ones.
#include <algorithm>
#include <cstdio>
#include <functional>

#include "lib/base/numbers.h"
#include "lib/host/slab.h"
#include "lib/plan/hyperparameters.h"

namespace {

using namespace offstep;
using simd::WeightFormat;

constexpr std::int64_t kElements = std::int64_t{1} << 24;  // far more than the caches hold
constexpr int kRounds = 7;

// One value's bits in each of two formats. fp32's are bf16's, with zeros below.
struct Value {
  const char* name;
  std::uint16_t bf16, fp16;
};

constexpr std::array kValues = {
    Value{"ordinary", 0x3C3C, 0x3C3C},   Value{"Zeros", 0, 0},
    Value{"Denormals", 0x0001, 0x0001},  Value{"Largest", 0x7F7F, 0x7BFF},
    Value{"Infinities", 0x7F80, 0x7C00}, Value{"NaNs", 0x7FC0, 0x7E00}};

// Room for the elements in any format, and for int8's scales.
struct Buffer {
  host::Slab slab{kElements * 4};

  std::byte* at(std::int64_t element, Format format) const {
    return slab.bytes().data() + element * size_of(format);
  }

  // int8 moments start as zeros.
  void fill(Format format, const Value& value) const {
    const std::uint32_t half = format == Format::fp16 ? value.fp16 : value.bf16;
    std::uint32_t word = half << 16 | (format == Format::fp32 ? 0 : half);
    if (format == Format::int8) word = 0;
    std::fill_n(reinterpret_cast<std::uint32_t*>(at(0, format)), kElements, word);
  }
};

struct Kernel {
  const char* name;
  Format model, moments;
  std::function<void(std::int64_t first)> run;  // on simd::kNormElements
};

class Bench {
 public:
  Kernel update(const char* name, WeightFormat weights, Format model, Format moments,
                bool averages = false) const {
    const bool has_master = weights != WeightFormat::bf16 && weights != WeightFormat::fp32;
    const simd::StepScalars scalars = step_scalars({}, 100, 1);
    return {name, model, moments, [=, this](std::int64_t first) {
              const std::int64_t scale = kElements + first / simd::kBlockElements;
              simd::adamw(target_, scalars,
                          {weights,
                           model,
                           moments,
                           weights_.at(first, model),
                           has_master ? extra_.at(first, Format::bf16) : nullptr,
                           gradient_.at(first, model),
                           m_.at(first, moments),
                           v_.at(first, moments),
                           nullptr,
                           simd::kNormElements,
                           {m_.at(scale, Format::int8), v_.at(scale, Format::int8), nullptr},
                           averages ? extra_.at(first, Format::fp32) : nullptr,
                           1e-3F},
                          {0, first});
            }};
  }

  Kernel norm(const char* name, Format format) const {
    return {name, format, format, [=, this](std::int64_t first) {
              simd::sum_squares(target_, format, gradient_.at(first, format), simd::kNormElements);
            }};
  }

  Kernel add(const char* name, Format format) const {
    return {name, format, format, [=, this](std::int64_t first) {
              simd::accumulate(target_,
                               {format, format, m_.at(first, format), gradient_.at(first, format),
                                simd::kNormElements},
                               1, {0, first});
            }};
  }

  double seconds(const Kernel& kernel, const Value& value) const {
    for (const Buffer* buffer : {&weights_, &gradient_}) buffer->fill(kernel.model, value);
    for (const Buffer* buffer : {&m_, &v_}) buffer->fill(kernel.moments, value);
    extra_.fill(Format::fp32, kValues[1]);
    const auto pass = [&] {
      for (std::int64_t at = 0; at < kElements; at += simd::kNormElements) kernel.run(at);
    };
    if (kernel.moments == Format::int8) pass();  // so that they follow the gradient
    const double start = now_seconds();
    pass();
    return now_seconds() - start;
  }

 private:
  simd::Target target_ = simd::choose_target("");
  Buffer weights_, gradient_, m_, v_, extra_;
};

}  // namespace

int main() try {
  const Bench bench;
  const Format bf16 = Format::bf16;
  const Format fp32 = Format::fp32;
  std::printf("| Kernel |");
  for (const Value& value : std::span(kValues).subspan(1)) std::printf(" %s |", value.name);
  std::puts("\n|---|---|---|---|---|---|");
  for (const Kernel& kernel :
       {bench.update("The default step", WeightFormat::bf16, bf16, bf16),
        bench.update("With an average", WeightFormat::bf16, bf16, bf16, true),
        bench.update("int8 moments", WeightFormat::bf16, bf16, Format::int8),
        bench.update("Mixed", WeightFormat::bf16_split, bf16, fp32),
        bench.update("fp16", WeightFormat::fp16_split, Format::fp16, fp32),
        bench.update("fp32", WeightFormat::fp32, fp32, fp32), bench.norm("The norm, bf16", bf16),
        bench.norm("The norm, fp32", fp32), bench.add("Adding a micro-batch, bf16", bf16),
        bench.add("Adding a micro-batch, fp32", fp32)}) {
    std::printf("| %s |", kernel.name);
    for (const Value& value : std::span(kValues).subspan(1)) {
      std::array<double, kRounds> ratios{};
      for (double& ratio : ratios)
        ratio = bench.seconds(kernel, value) / bench.seconds(kernel, kValues[0]);
      std::ranges::sort(ratios);
      std::printf(" %.2f |", ratios[kRounds / 2]);
    }
    std::puts("");
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
