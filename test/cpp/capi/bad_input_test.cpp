#include <functional>

#include "test/cpp/support/environment.h"
#include "test/cpp/support/trainer.h"

using namespace reference;

namespace {

// Whatever `misuse` does between two steps, the run ends as if it had not.
void changes_nothing(const Route& route, const std::function<void(Trainer&)>& misuse) {
  Trainer plain({});
  plain.train(1);
  plain.train(1);
  Trainer trainer({.route = route});
  trainer.train(1);
  const std::int64_t host_bytes = trainer.stats().host_bytes;
  misuse(trainer);
  trainer.options = initialised(offstep_step_options_init);
  trainer.train(1);
  CHECK(trainer.snapshot() == plain.snapshot());
  CHECK(trainer.stats().host_bytes == host_bytes);
}

// Adds a good tensor and then one that `spoil` has changed.
offstep_status add_spoilt(Trainer& trainer, const std::function<void(offstep_tensor&)>& spoil) {
  std::vector<offstep_tensor> tensors(2, trainer.describe(3));
  for (int i = 0; i < 2; ++i) {
    tensors[i].index = 10 + i;
    tensors[i].weights = trainer.caller.allocate(trainer.bytes(3));
  }
  tensors[1].name = "spoilt";
  spoil(tensors[1]);
  return offstep_add_tensors(trainer.optimizer, tensors.data(), tensors.size());
}

constexpr offstep_status kInvalid = OFFSTEP_INVALID_ARGUMENT;

}  // namespace

TEST_CASE("a bad tensor is refused by name, and none of its batch is added") {
  changes_nothing(kStreamed, [](Trainer& t) {
    using T = offstep_tensor;
    REFUSED(add_spoilt(t, [](T& x) { x.weights = nullptr; }), kInvalid,
            "pointer of spoilt is null");
    REFUSED(add_spoilt(t, [&](T& x) { x.weights = t.gradients[1] + 1; }), kInvalid, "not aligned");
    REFUSED(add_spoilt(t, [&](T& x) { x.weights = t.weights[1] + 2; }), kInvalid,
            "tensor 1 and spoilt overlap");
    REFUSED(add_spoilt(t, [](T& x) { x.dtype = 9; }), kInvalid, "dtype of spoilt");
    REFUSED(add_spoilt(t, [](T& x) { x.element_count = -1; }), kInvalid, "negative element_count");
    REFUSED(add_spoilt(t, [](T& x) { x.index = 10; }), kInvalid, "which is taken");
    REFUSED(add_spoilt(t, [](T& x) { x.index = -1; }), kInvalid, "index of spoilt");
    REFUSED(add_spoilt(t, [](T& x) { x.group = 1; }), kInvalid, "has not been set");
    REFUSED(add_spoilt(t, [](T& x) { x.device = -2; }), kInvalid, "invalid device");
    REFUSED(add_spoilt(t, [](T& x) { x.size = 8; }), kInvalid, "not initialised");
    REFUSED(add_spoilt(t, [](T& x) { x.element_count = INT64_MAX; }), OFFSTEP_OUT_OF_MEMORY,
            "no machine");
    const auto huge = [](T& x) {
      x.device = 0;
      x.element_count = std::int64_t{1} << 44;
    };
    REFUSED(add_spoilt(t, huge), OFFSTEP_OUT_OF_MEMORY,
            "17.6T parameters need 141 TB of host memory");
    REFUSED(offstep_before_use(t.optimizer, 10), kInvalid, "no tensor has index 10");
  });
}

TEST_CASE("a pointer that is not on its GPU is refused") {
  changes_nothing(kGpu, [](Trainer& t) {
    Bytes host(t.bytes(3));
    REFUSED(add_spoilt(t, [&](offstep_tensor& x) { x.weights = host.data(); }), kInvalid,
            "weights pointer of spoilt should be on GPU 0, but it is not GPU memory");
    REFUSED(add_spoilt(t, [](offstep_tensor& x) { x.device = 99; }), OFFSTEP_DEVICE_ERROR,
            "GPU 99");
    REFUSED(offstep_set_weights(t.optimizer, 3, host.data()), kInvalid, "not GPU memory");
    REFUSED(add_spoilt(t, [](offstep_tensor& x) { x.device = OFFSTEP_HOST; }), kInvalid,
            "weights of spoilt are not all in host memory");
    REFUSED(offstep_set_stream(t.optimizer, -7, nullptr), kInvalid, "no device -7");
    t.given[3] = host.data();
    REFUSED(t.step(), kInvalid, "gradient pointer of tensor 3");
  });
  changes_nothing(kInPlace, [](Trainer& t) {
    REFUSED(add_spoilt(t, [](offstep_tensor& x) { x.device = 0; }), kInvalid, "in_place");
  });
}

TEST_CASE("a bad step is refused before anything is updated") {
  changes_nothing(kInPlace, [](Trainer& t) {
    t.backward(0);
    t.given[5] = t.weights[1] + 8;
    REFUSED(t.step(), kInvalid, "gradient of tensor 5 overlaps the weights of tensor 1");
    t.given.push_back(t.gradients[0]);
    REFUSED(t.step(), kInvalid, "no tensor has index 6");
    t.given.pop_back();
    for (const double limit : {0.0, -1.0, double{NAN}}) {
      t.options.max_grad_norm = limit;
      REFUSED(t.step(), kInvalid, "max_grad_norm must be positive");
    }
    t.options.max_grad_norm = 1;
    t.options.gradient_scale = INFINITY;
    REFUSED(t.step(), kInvalid, "gradient_scale");
    t.options.gradient_scale = 1;
    OK(offstep_set_weights(t.optimizer, 3, t.weights[1]));
    REFUSED(t.step(), kInvalid, "overlap in memory");
    OK(offstep_set_weights(t.optimizer, 3, t.weights[3]));
    REFUSED(offstep_gradient_ready(t.optimizer, 0, t.gradients[0], nullptr), OFFSTEP_INVALID_STATE,
            "offload_gradients");
    REFUSED(offstep_set_step_count(t.optimizer, 0, -1), kInvalid, "step count of tensor 0");
  });
}

TEST_CASE("an invalid hyperparameter is refused by name") {
  changes_nothing(kInPlace, [](Trainer& t) {
    using G = offstep_group;
    for (const auto& field : {std::pair(&G::lr, "lr must"), std::pair(&G::beta1, "betas[0] must"),
                              std::pair(&G::beta2, "betas[1] must"), std::pair(&G::eps, "eps must"),
                              std::pair(&G::weight_decay, "weight_decay must")}) {
      for (const double value : {-1e-9, double{NAN}, double{INFINITY}}) {
        auto group = initialised(offstep_group_init);
        group.*field.first = value;
        REFUSED(offstep_set_group(t.optimizer, 0, &group), kInvalid, field.second);
      }
    }
  });
}

TEST_CASE("null arguments are refused") {
  changes_nothing(kInPlace, [](Trainer& t) {
    REFUSED(offstep_step(nullptr, &t.options), kInvalid, "optimizer is null");
    REFUSED(offstep_step(t.optimizer, nullptr), kInvalid, "options is null");
    REFUSED(offstep_set_group(t.optimizer, 0, nullptr), kInvalid, "group is null");
    REFUSED(offstep_add_tensors(t.optimizer, nullptr, 1), kInvalid, "tensors is null");
    REFUSED(offstep_gradient_norm(t.optimizer, nullptr, 0, nullptr), kInvalid, "norm is null");
    REFUSED(offstep_set_order(t.optimizer, nullptr, 1), kInvalid, "indices is null");
    REFUSED(offstep_get_state(t.optimizer, 0, nullptr), kInvalid, "state is null");
    REFUSED(offstep_get_step_counts(t.optimizer, nullptr, 1), kInvalid, "steps is null");
    REFUSED(offstep_lease_state(t.optimizer, nullptr), kInvalid, "lease is null");
    REFUSED(offstep_get_stats(t.optimizer, nullptr), kInvalid, "stats is null");
    offstep_destroy(nullptr);
    offstep_release_state(nullptr);
  });
}

TEST_CASE("a bad configuration makes no optimizer") {
  using C = offstep_config;
  const auto create = [](const std::function<void(C&)>& spoil) {
    auto config = initialised(offstep_config_init);
    spoil(config);
    offstep_optimizer* optimizer = nullptr;
    const offstep_status status = offstep_create(&config, &optimizer);
    CHECK(optimizer == nullptr);
    return status;
  };
  REFUSED(create([](C& c) { c.threads = -1; }), kInvalid, "threads must");
  REFUSED(create([](C& c) { c.bucket_bytes = -1; }), kInvalid, "bucket_bytes must");
  REFUSED(create([](C& c) { c.moments = OFFSTEP_FP16; }), kInvalid, "moments must");
  REFUSED(create([](C& c) { c.transfer = 3; }), kInvalid, "transfer is 3");
  const Variable simd("OFFSTEP_SIMD", "mmx");
  REFUSED(create([](C&) {}), kInvalid, "OFFSTEP_SIMD");
}

TEST_CASE("running clipping is refused where it cannot work, and its calls where it is off") {
  REFUSED(Trainer({.mode = Mode::in_backward, .clipping = 2}, false).open(),
          OFFSTEP_INVALID_ARGUMENT, "OFFSTEP_CLIPPING_*");
  for (const Mode mode : {Mode::at_step, Mode::offloaded}) {
    REFUSED(Trainer({.mode = mode, .clipping = OFFSTEP_CLIPPING_RUNNING}, false).open(),
            OFFSTEP_INVALID_ARGUMENT, "for step_in_backward");
  }
  const Trainer exact({.mode = Mode::in_backward});
  REFUSED(offstep_set_running_limit(exact.optimizer, 1), OFFSTEP_INVALID_STATE, "config.clipping");
  REFUSED(offstep_set_norm_shares(exact.optimizer, nullptr, 0), OFFSTEP_INVALID_STATE,
          "config.clipping");
}

TEST_CASE("a bad limit, history or norm is refused, and changes nothing") {
  Trainer plain(clipped_model(kGpu, true));
  Trainer trainer(plain.setup);
  for (const Trainer* each : {&plain, &trainer}) OK(offstep_set_running_limit(each->optimizer, 1));
  plain.train(1);
  trainer.train(1);
  offstep_optimizer* optimizer = trainer.optimizer;
  for (const double limit : {0.0, -1.0, std::nan("")})
    REFUSED(offstep_set_running_limit(optimizer, limit), OFFSTEP_INVALID_ARGUMENT, "positive");
  for (const double share : {-0.1, 1.1, std::nan("")}) {
    const std::vector shares = {0.5, share};
    REFUSED(offstep_set_norm_shares(optimizer, shares.data(), 2), OFFSTEP_INVALID_ARGUMENT,
            "from 0 to 1");
  }
  REFUSED(offstep_set_norm_shares(optimizer, nullptr, 1), OFFSTEP_INVALID_ARGUMENT, "is null");
  REFUSED(offstep_get_norm_shares(optimizer, nullptr, 1), OFFSTEP_INVALID_ARGUMENT, "is null");
  const float on_host = 1;
  const auto give = [&](const float* norm) {
    return offstep_gradient_ready_with_norm(optimizer, 0, trainer.gradients[0], norm, nullptr);
  };
  REFUSED(give(nullptr), OFFSTEP_INVALID_ARGUMENT, "norm is null");
  REFUSED(give(&on_host), OFFSTEP_INVALID_ARGUMENT, "norm pointer of tensor 0 should be on GPU 0");
  plain.train(1);
  trainer.train(1);
  CHECK((trainer.snapshot() == plain.snapshot()));
}

TEST_CASE("a call on a stream that captures a graph is refused, and spoils neither run nor graph") {
  Trainer plain({});
  plain.train(1);
  plain.train(1);
  for (const Mode mode : {Mode::at_step, Mode::offloaded, Mode::in_backward}) {
    Trainer t({.route = kGpu, .mode = mode});
    t.options.overlap = 1;
    t.backward(0);
    t.caller.stall(20'000);  // so that the copies' threads are still at work during the capture
    OK(t.step());
    t.caller.begin_capture();
    double norm = 0;
    REFUSED(offstep_gradient_norm(t.optimizer, nullptr, 0, &norm), OFFSTEP_INVALID_STATE, "graph");
    REFUSED(t.step(), OFFSTEP_INVALID_STATE, "is capturing a CUDA graph");
    if (mode != Mode::at_step) {
      REFUSED(offstep_gradient_ready(t.optimizer, 1, t.gradients[1], t.caller.stream()),
              OFFSTEP_INVALID_STATE, "is capturing a CUDA graph");
    }
    OK(offstep_wait(t.optimizer));
    t.caller.end_capture();
    t.train(1);
    CHECK(t.snapshot() == plain.snapshot());
  }
}
