// A model and its optimizer, through the C API alone.
#pragma once

#include <doctest/doctest.h>

#include <string>

#include "test/cpp/support/caller.h"

#define OK(call) REQUIRE_MESSAGE((call) == OFFSTEP_OK, std::string(offstep_last_error()))

// The call fails with this status, and a message that holds these words.
#define REFUSED(call, status, words)                         \
  do {                                                       \
    CHECK((call) == (status));                               \
    CHECK(offstep_last_error() == doctest::Contains(words)); \
  } while (false)

struct Route {
  const char* name;
  int device;
  int transfer;
};
inline constexpr Route kInPlace{"in place", OFFSTEP_HOST, OFFSTEP_TRANSFER_IN_PLACE};
inline constexpr Route kStreamed{"streamed on the host", OFFSTEP_HOST, OFFSTEP_TRANSFER_STREAM};
inline constexpr Route kGpu{"on a GPU", 0, OFFSTEP_TRANSFER_AUTO};
inline const std::vector<Route> kRoutes = {kInPlace, kStreamed, kGpu};

enum class Mode { at_step, offloaded, in_backward };

struct Setup {
  Route route = kInPlace;
  Mode mode = Mode::at_step;
  reference::Format format = reference::Format::bf16;
  bool master_weights = false;
  int moments = OFFSTEP_DEFAULT;
  int threads = 2;
  std::int64_t bucket_bytes = 40000;
  std::vector<std::int64_t> sizes = {1, 70001, 0, 130, 8192, 33000};
  bool null_stream = false;
  const offstep_ranks* ranks = nullptr;
  int clipping = OFFSTEP_CLIPPING_EXACT;
  bool gives_norms = false;  // with each gradient that is handed over
  bool measure_waits = false;
};

inline const std::vector<Setup> kPrecisions = {
    {},
    {.master_weights = true},
    {.master_weights = true, .moments = OFFSTEP_FP32},
    {.moments = OFFSTEP_INT8},
    {.format = reference::Format::fp16},
    {.format = reference::Format::fp32},
};

// A model for which step_in_backward keeps no array of gradients. Its last tensor, which backward
// reaches first, is larger than all the staging slots together.
inline Setup ring_model(Route route, Setup setup = {}) {
  setup.route = route;
  setup.mode = Mode::in_backward;
  setup.bucket_bytes = 1;
  setup.sizes = {20000, 130, 0, 16384, 16500, 70001};
  return setup;
}

inline Setup clipped_model(Route route, bool gives_norms, const Setup& precision = {}) {
  Setup setup = ring_model(route, precision);
  setup.clipping = OFFSTEP_CLIPPING_RUNNING;
  setup.gives_norms = gives_norms;
  return setup;
}

struct Snapshot {
  std::vector<reference::Bytes> weights, exp_avg, exp_avg_sq, master;
  std::vector<std::int64_t> steps;
  bool operator==(const Snapshot&) const = default;
};

template <class Struct>
Struct initialised(void (*init)(Struct*, size_t)) {
  Struct value;
  init(&value, sizeof value);
  return value;
}

class Trainer {
 public:
  // Without `opens`, call open() to make the optimizer.
  explicit Trainer(Setup chosen, bool opens = true);
  ~Trainer() { offstep_destroy(optimizer); }

  offstep_status open();
  int count() const { return static_cast<int>(setup.sizes.size()); }
  std::size_t bytes(int tensor) const { return setup.sizes[tensor] * size_of(setup.format); }
  offstep_tensor describe(int tensor) const;
  reference::Bytes initial_weights(int tensor) const;
  reference::Bytes gradient(int tensor, int round) const;

  // Queues the gradient, and hands it over as the mode asks.
  offstep_status give(int tensor, const reference::Bytes& gradient);
  void backward(int round);
  void accumulate(int round);  // a backward that only adds to the sums
  offstep_status step();       // with `options`
  void train(int rounds);

  Snapshot host_state() const;
  Snapshot snapshot();
  offstep_stats stats() const;
  std::vector<double> norm_shares() const;

  Setup setup;
  Caller caller;
  std::vector<std::byte*> weights, gradients, norms;
  std::vector<const void*> given;
  std::vector<std::string> warnings;
  offstep_step_options options = initialised(offstep_step_options_init);
  offstep_optimizer* optimizer = nullptr;
};
