#include "tools/offload-bench/workload.h"

#include <algorithm>
#include <cstring>

#include "gpu/backend.h"
#include "lib/host/limits.h"
#include "tools/offload-bench/report.h"

namespace offstep::bench {
namespace {

// Keeps the weights and the gradient from sharing cache sets.
constexpr std::int64_t kGapBytes = 10304;

// Both signs, and magnitudes that span a factor of 16 from the given exponent.
void fill_pattern(std::span<std::byte> bytes, Format format, int exponent) {
  for (std::int64_t at = 0; at < std::ssize(bytes); at += size_of(format)) {
    const std::uint32_t random = simd::chain(exponent, at) & 0xFFFF;
    std::uint32_t bits = (random & 0x81FF) + ((127 + exponent) << 7);
    if (format == Format::fp16) bits = (random & 0x8FFF) + ((15 + exponent) << 10);
    if (format == Format::fp32) bits <<= 16;
    std::memcpy(&bytes[at], &bits, size_of(format));
  }
}

void fill(device::Device& device, std::byte* array, const TensorSpec& spec, int exponent) {
  const host::Slab pattern(1 << 20);
  const std::int64_t length = std::ssize(pattern.bytes());
  fill_pattern(pattern.bytes().first(std::min(length, spec.bytes())), spec.format, exponent);
  const auto pin = device.pin(pattern.bytes());
  const auto stream = device.make_stream(device::Direction::to_device);
  for (std::int64_t at = 0; at < spec.bytes(); at += length) {
    stream->copy(array + at, pattern.bytes().data(), std::min(length, spec.bytes() - at));
  }
  stream->synchronize();
}

}  // namespace

Options NamedPrecision::applied_to(Options options) const {
  options.master_weights = master_weights;
  options.moments = moments;
  return options;
}

TensorSpec Workload::spec() const {
  return {.name = "weights", .element_count = params, .format = dtype, .device = device};
}

std::int64_t Workload::host_bytes(int engine_count) const {
  const TensorSpec tensor = spec();
  const std::int64_t model_bytes = device == kHost ? 2 * tensor.bytes() : 0;
  return model_bytes + engine_count * host_bytes_for({&tensor, 1}, options);
}

void Workload::require_room(int engine_count) const {
  const std::int64_t bytes = host_bytes(engine_count);
  if (const auto free = host::free_memory(); free && bytes > free->bytes) {
    fail(Fault::out_of_memory, count_text(params), " parameters need ", bytes_text(bytes),
         " of host memory, but ", free->holder, " has ", bytes_text(free->bytes),
         " free. A smaller --params takes the same time a parameter");
  }
  if (device == kHost) return;
  const std::int64_t gpu_bytes = gpu::open_device(device)->memory_bytes().value_or(0);
  if (2 * spec().bytes() > gpu_bytes) {
    fail(Fault::out_of_memory, count_text(params), " parameters and their gradients need ",
         bytes_text(2 * spec().bytes()), ", but GPU ", device, " has ", bytes_text(gpu_bytes));
  }
}

std::string Workload::description() const {
  const Precision precision = choose_precision(spec(), options);
  const std::string route = device != kHost      ? text("GPU ", device)
                            : precision.streamed ? "streamed"
                                                 : "in place";
  return text(name_of(dtype), precision.element_bytes[kMaster] > 0 ? " with masters" : "", ", ",
              name_of(precision.moments), " moments, ", options.ema_decay > 0 ? "an average, " : "",
              route);
}

Model::Model(const Workload& workload)
    : spec_(workload.spec()),
      device_(gpu::open_device(spec_.device)),
      memory_(device_->allocate(2 * round_up(spec_.bytes(), 64) + kGapBytes)),
      gradient_(memory_.get() + round_up(spec_.bytes(), 64) + kGapBytes) {
  spec_.weights = memory_.get();
  fill(*device_, spec_.weights, spec_, -8);
  fill(*device_, gradient_, spec_, -12);
}

Stepper::Stepper(const Model& model, const Options& options)
    : model_(model), engine_(options, gpu::open_device) {
  engine_.set_group(0, {.lr = 1e-5});
  engine_.add_tensors({&model.spec(), 1});
  step_seconds();
}

double Stepper::step_seconds() {
  const void* gradient = model_.gradient();
  const double start = now_seconds();
  engine_.step({.gradients = {&gradient, 1}});
  return now_seconds() - start;
}

LinkSpeed measure_link(int gpu) {
  constexpr std::int64_t kBytes = std::int64_t{64} << 20;
  const auto device = gpu::open_device(gpu);
  const auto there = device->allocate(2 * kBytes);
  const host::Slab here(2 * kBytes);
  std::ranges::fill(here.bytes(), std::byte{0});
  const auto pin = device->pin(here.bytes());
  const auto down = device->make_stream(device::Direction::to_host);
  const auto up = device->make_stream(device::Direction::to_device);
  const auto speed = [&](bool goes_down, bool goes_up) {
    std::vector<double> times(5);
    for (double& seconds : times) {
      const double start = now_seconds();
      if (goes_down) down->copy(here.bytes().data(), there.get(), kBytes);
      if (goes_up) up->copy(there.get() + kBytes, here.bytes().data() + kBytes, kBytes);
      down->synchronize();
      up->synchronize();
      seconds = now_seconds() - start;
    }
    return kBytes / median(times);
  };
  return {speed(true, false), speed(false, true), speed(true, true)};
}

std::optional<std::int64_t> first_gpu_bytes() {
  try {
    return gpu::open_device(0)->memory_bytes();
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace offstep::bench
