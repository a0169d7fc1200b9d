// The engine's arguments and results. offstep.h documents the fields.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/plan/gradient_mode.h"
#include "lib/plan/paged.h"
#include "simd/kernels.h"

namespace offstep {

using simd::Format;

inline constexpr int kHost = OFFSTEP_HOST;  // the device number of ordinary memory
inline constexpr int kMaxThreads = 1024;
// Far beyond any machine, and far from overflowing a sum of sizes.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 50;
inline constexpr std::int64_t kMaxSteps = std::int64_t{1} << 53;  // which a double holds exactly

enum class Transfer { automatic, stream, in_place };
enum class Clipping { exact, running };

// The cores that one rank gets of its machine's.
struct CoreShare {
  std::vector<int> cores;
  int rank_count = 1;  // on this machine
};

// The settings that hold for an engine's whole life.
struct Options {
  bool master_weights = false;
  std::optional<Format> moments = std::nullopt;
  Transfer transfer = Transfer::automatic;
  GradientMode gradients = GradientMode::at_step;
  Clipping clipping = Clipping::exact;
  bool measure_waits = false;
  double ema_decay = 0;  // 0: no average
  int threads = 0;
  std::int64_t bucket_bytes = std::int64_t{16} << 20;
  bool reduce_gradients = true;
  std::string trace_path = {};                    // empty: no trace
  std::optional<CoreShare> share = std::nullopt;  // of the machine, if ranks have divided it
  std::function<void(const std::string&)> warn = [](const std::string&) {};

  const GradientModeTraits& mode() const { return kGradientModes[static_cast<int>(gradients)]; }
  bool slices_whole_blocks() const { return moments == Format::int8; }
};

// AdamW's hyperparameters for one group of tensors.
struct ParamGroup {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool maximize = false;
  std::uint64_t seed = 0;
  bool l2_decay = false;

  bool operator==(const ParamGroup&) const = default;
};

// A tensor as its caller describes it, and the part of it that this rank steps.
struct TensorSpec {
  int index = 0;
  std::string name;
  std::byte* weights = nullptr;
  std::int64_t element_count = 0;  // that this rank steps
  Format format = Format::bf16;
  int device = kHost;
  int group = 0;
  bool amsgrad = false;
  std::string shape = {};
  // Where those elements lie in the whole tensor. Until it is placed, the total is -1 for a tensor
  // that the caller gave whole.
  std::int64_t first_element = 0, total_elements = -1;
  bool sliced = false;  // the caller's memory holds the whole tensor, and not just those elements
  bool in_small_model = false;  // one that would save little by keeping no gradients
  // If set, `weights` is a pager's host memory, whatever the device, and is stepped where it is.
  std::shared_ptr<PagedWeight> paged = nullptr;
  bool external = false;  // the caller steps it, and the engine handles only its gradient

  std::int64_t bytes() const { return element_count * size_of(format); }
  std::int64_t caller_bytes() const { return sliced ? total_elements * size_of(format) : bytes(); }
  std::int64_t caller_offset(std::int64_t element) const {
    return (element + (sliced ? first_element : 0)) * size_of(format);
  }
};

// By tensor index. A null or missing entry means no gradient.
using Gradients = std::span<const void* const>;

// The arguments of one step.
struct StepOptions {
  Gradients gradients = {};
  double gradient_scale = 1;
  double max_grad_norm = std::numeric_limits<double>::infinity();
  std::optional<bool> skip_nonfinite = std::nullopt;
  bool measure_norm = false;
  std::optional<double> known_norm = std::nullopt;
  bool keep_gradients = false;
  bool overlap = false;

  bool clips() const { return max_grad_norm < std::numeric_limits<double>::infinity(); }
  bool skips_nonfinite() const { return skip_nonfinite.value_or(clips()); }
};

using Stats = offstep_stats;

}  // namespace offstep
