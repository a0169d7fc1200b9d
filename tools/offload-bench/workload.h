// A made-up model, and engines that step it.
#pragma once

#include <array>

#include "tools/offload-bench/roof.h"

namespace offstep::bench {

// One choice of formats, with the name that reports give it.
struct NamedPrecision {
  const char* name;
  Format dtype;
  bool master_weights;
  std::optional<Format> moments;

  Options applied_to(Options options) const;
};

inline constexpr std::array kPrecisions = {
    NamedPrecision{"default", Format::bf16, false, std::nullopt},
    NamedPrecision{"int8 moments", Format::bf16, false, Format::int8},
    NamedPrecision{"master weights", Format::bf16, true, std::nullopt},
    NamedPrecision{"master weights, fp32 moments", Format::bf16, true, Format::fp32},
    NamedPrecision{"fp16 model", Format::fp16, false, std::nullopt},
    NamedPrecision{"fp32 model", Format::fp32, false, std::nullopt},
};

// The size, the place and the options of a made-up model.
struct Workload {
  std::int64_t params = std::int64_t{1} << 27;
  Format dtype = Format::bf16;
  int device = kHost;
  Options options = {};

  TensorSpec spec() const;
  // With this many engines stepping the one model.
  std::int64_t host_bytes(int engine_count = 1) const;
  void require_room(int engine_count = 1) const;
  std::string description() const;
};

// Owns a workload's weights and gradient, as one tensor.
class Model {
 public:
  explicit Model(const Workload& workload);

  const TensorSpec& spec() const { return spec_; }
  const std::byte* gradient() const { return gradient_; }

 private:
  TensorSpec spec_;
  std::unique_ptr<device::Device> device_;
  device::Buffer memory_;
  std::byte* gradient_;
};

// An engine that has taken its first step.
class Stepper {
 public:
  Stepper(const Model& model, const Options& options);

  double step_seconds();
  Roof roof() { return {engine_, model_.gradient()}; }
  Stats stats() { return engine_.stats(); }

 private:
  const Model& model_;
  Engine engine_;
};

// Bytes a second, between a GPU and pinned memory.
struct LinkSpeed {
  double to_host, to_device;
  double both;  // each way, while the other is busy too
};

LinkSpeed measure_link(int gpu);

// The first GPU's whole memory, if there is one that works.
std::optional<std::int64_t> first_gpu_bytes();

}  // namespace offstep::bench
