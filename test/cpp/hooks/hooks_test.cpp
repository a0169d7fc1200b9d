// hooks.h, which must give the bits of the C API that it stands on.
#include "offstep/hooks.h"

#include <numeric>

#include "test/cpp/support/environment.h"
#include "test/cpp/support/world.h"

#define HOOKED(call) REQUIRE_MESSAGE((call) == OFFSTEP_OK, std::string(offstep_hooks_last_error()))

namespace {

const std::vector<std::int64_t> kLayers = {9001, 3, 20000};
const std::int64_t kFlatCount = std::reduce(kLayers.begin(), kLayers.end());

reference::Bytes flattened(const std::vector<reference::Bytes>& parts) {
  reference::Bytes flat;
  for (const reference::Bytes& part : parts) flat.insert(flat.end(), part.begin(), part.end());
  return flat;
}

// Two steps of two micro-batches each.
reference::Bytes through_the_c_api(double scale, bool master_weights = false) {
  Trainer trainer({.mode = Mode::offloaded, .master_weights = master_weights, .sizes = kLayers});
  auto group = initialised(offstep_group_init);
  group.lr = 0.05;
  OK(offstep_set_group(trainer.optimizer, 0, &group));
  trainer.options.gradient_scale = scale;
  for (int round = 0; round < 4; ++round) {
    trainer.backward(round);
    if (round % 2 == 1) OK(trainer.step());
  }
  return flattened(trainer.snapshot().weights);
}

// One flat buffer of weights. Gradients come in another, or else through one layer's worth.
reference::Bytes through_hooks(const Setup& setup, bool shares_a_buffer) {
  const Trainer source({.sizes = kLayers}, false);
  Caller caller(setup.route.device);
  std::byte* weights = caller.allocate(2 * kFlatCount);
  std::byte* gradients = caller.allocate(2 * kFlatCount);
  const std::vector<std::byte*> layers = {weights, weights + 2 * kLayers[0],
                                          weights + 2 * (kLayers[0] + kLayers[1])};
  auto engine = initialised(offstep_config_init);
  engine.ranks = setup.ranks;
  engine.transfer = setup.route.transfer;
  engine.step_in_backward = setup.mode == Mode::in_backward ? 1 : 0;
  engine.clipping = setup.clipping;
  auto config = initialised(offstep_hooks_config_init);
  config.device = setup.route.device;
  config.overlap = setup.ranks == nullptr ? 1 : 0;
  config.engine = &engine;
  offstep_hooks* hooks = nullptr;
  HOOKED(offstep_hooks_create(&config, &hooks));
  for (int i = 0; i < 3; ++i) {
    caller.write(layers[i], source.initial_weights(i));
    HOOKED(offstep_hooks_register(hooks, nullptr, layers[i], kLayers[i], 0.01));
  }

  for (int round = 0; round < 4; ++round) {
    HOOKED(offstep_hooks_before_use(hooks, weights, kFlatCount, caller.stream()));
    if (!shares_a_buffer)
      HOOKED(offstep_hooks_before_gradient_write(hooks, gradients, kFlatCount, caller.stream()));
    for (int i = 2; i >= 0; --i) {
      reference::Bytes gradient = source.gradient(i, round);
      if (setup.ranks != nullptr) gradient = share_of(gradient, setup.format, *setup.ranks);
      if (!shares_a_buffer) {
        caller.write(gradients + (layers[i] - weights), gradient);
        continue;
      }
      HOOKED(offstep_hooks_before_gradient_write(hooks, gradients, kLayers[i], caller.stream()));
      caller.write(gradients, gradient);
      HOOKED(
          offstep_hooks_gradient_ready(hooks, layers[i], kLayers[i], gradients, caller.stream()));
    }
    if (!shares_a_buffer)
      HOOKED(offstep_hooks_gradient_ready(hooks, weights, kFlatCount, gradients, caller.stream()));
    if (round % 2 == 1) HOOKED(offstep_hooks_step(hooks, 0.05, 0.5, caller.stream()));
  }
  HOOKED(offstep_hooks_before_use(hooks, weights + 2, kFlatCount - 2, caller.stream()));
  reference::Bytes found = caller.read(weights, 2 * kFlatCount);
  offstep_hooks_destroy(hooks);
  return found;
}

}  // namespace

TEST_SUITE_BEGIN("hooks");

TEST_CASE("hooks accumulate from a flat buffer, or through one that every layer shares") {
  const reference::Bytes expected = through_the_c_api(0.5);
  for (const Route& route : kRoutes) {
    for (const bool shares : {false, true})
      CHECK((through_hooks({.route = route}, shares) == expected));
  }
}

TEST_CASE("hooks offload gradients, even if the engine's config asks to step in backward") {
  const Setup setup{.mode = Mode::in_backward, .clipping = OFFSTEP_CLIPPING_RUNNING};
  CHECK((through_hooks(setup, false) == through_the_c_api(0.5)));
}

TEST_CASE("hooks average over ranks, and find the ends of micro-batches themselves") {
  const reference::Bytes expected = through_the_c_api(0.5 / gpu_count());
  for (const bool shares : {false, true}) {
    on_ranks({.route = kGpu}, gpu_count(), [&](const Setup& setup, offstep_ranks&) {
      CHECK((through_hooks(setup, shares) == expected));
    });
  }
}

TEST_CASE("the environment configures hooks, and a bad value is named") {
  {
    const Variable master("OFFSTEP_MASTER_WEIGHTS", "1");
    CHECK((through_hooks({}, false) == through_the_c_api(0.5, true)));
  }
  const auto config = initialised(offstep_hooks_config_init);
  for (const char* name : {"OFFSTEP_MASTER_WEIGHTS", "OFFSTEP_MOMENTS", "OFFSTEP_TRANSFER",
                           "OFFSTEP_MAX_GRAD_NORM", "OFFSTEP_BUCKET_BYTES", "OFFSTEP_SEED"}) {
    for (const char* value : {"-1", "1,5", "16MB"}) {
      const Variable bad(name, value);
      offstep_hooks* hooks = nullptr;
      CHECK(offstep_hooks_create(&config, &hooks) == OFFSTEP_INVALID_ARGUMENT);
      CHECK(offstep_hooks_last_error() == doctest::Contains(name));
    }
  }
}

TEST_CASE(
    "hooks clip, decay each tensor by its own rate, and refuse memory that they do not know") {
  const Variable limit("OFFSTEP_MAX_GRAD_NORM", "2.5");
  std::vector<float> weights = {1, 1, 1, 1};
  const std::vector<float> gradient = {3, 4, 0, 0};
  auto config = initialised(offstep_hooks_config_init);
  config.dtype = OFFSTEP_FP32;
  offstep_hooks* hooks = nullptr;
  HOOKED(offstep_hooks_create(&config, &hooks));
  HOOKED(offstep_hooks_register(hooks, "a", weights.data(), 2, 0));
  HOOKED(offstep_hooks_register(hooks, "b", &weights[2], 2, 0.5));
  CHECK(offstep_hooks_register(hooks, "c", &weights[1], 1, 0) == OFFSTEP_INVALID_ARGUMENT);
  CHECK(offstep_hooks_last_error() == doctest::Contains("c overlaps a"));
  for (const std::int64_t count : {0, 1, 3, 16}) {
    CHECK(offstep_hooks_gradient_ready(hooks, weights.data(), count, gradient.data(), nullptr) !=
          OFFSTEP_OK);
    CHECK(offstep_hooks_last_error() == doctest::Contains("whole registered tensors"));
  }
  CHECK(offstep_hooks_step(hooks, 0.25, 1, nullptr) == OFFSTEP_INVALID_STATE);
  HOOKED(offstep_hooks_gradient_ready(hooks, weights.data(), 4, gradient.data(), nullptr));
  CHECK(offstep_hooks_step(hooks, 0.25, 0, nullptr) == OFFSTEP_INVALID_ARGUMENT);
  double norm = 0;
  HOOKED(offstep_hooks_norm(hooks, &norm, nullptr));
  CHECK(norm == 5);
  HOOKED(offstep_hooks_step(hooks, 0.25, 1, nullptr));
  CHECK(weights[0] == doctest::Approx(0.75));
  CHECK(weights[3] == 0.875);

  offstep_optimizer* optimizer = nullptr;
  HOOKED(offstep_hooks_optimizer(hooks, &optimizer, nullptr));
  offstep_state state{};
  state.size = sizeof state;
  OK(offstep_get_state(optimizer, 0, &state));
  CHECK(static_cast<float*>(state.exp_avg)[1] == doctest::Approx(0.1 * 4 / 2));
  offstep_hooks_destroy(hooks);
}

TEST_SUITE_END();
