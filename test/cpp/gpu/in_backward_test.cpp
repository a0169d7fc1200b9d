// Steps in backward under the double's delays and faults.
#include <cstdlib>
#include <memory>
#include <utility>

#include "test/cpp/support/on_double.h"

using namespace reference;

namespace {

// Many tensors that are small beside the first to arrive, so that several are stepped before their
// sums have been measured. The last step reaches the cap while some still are.
Snapshot after_advances(Setup setup) {
  setup.sizes.assign(9, 16384);
  Trainer trainer(setup);
  trainer.options.overlap = 1;
  OK(offstep_set_running_limit(trainer.optimizer, 1));
  for (int round = 0; round < 6; ++round) {
    OK(offstep_set_accumulating(trainer.optimizer, 1 - round % 2));
    for (int i = trainer.count() - 1; i >= 0; --i) {
      const double gain = i == 8 ? 8 : round >= 4 && i == 1 ? 1000 : 1 + (i * round) % 3 * 0.3;
      OK(trainer.give(i, random(16384, setup.format, 10 * round + i, -gain, gain)));
    }
    if (round % 2 == 1) OK(trainer.step());
  }
  return trainer.snapshot();
}

// A held step, one without sums and one with, from gradients that are on the GPU already.
class FaultyRun {
 public:
  explicit FaultyRun(const Setup& setup) : trainer(setup) {
    if (setup.clipping == OFFSTEP_CLIPPING_RUNNING)
      OK(offstep_set_running_limit(trainer.optimizer, 1));
    for (int i = 0; i < trainer.count(); ++i) {
      const Bytes gradient = random(setup.sizes[i], setup.format, i, -1.0 / (1 + 9 * i), 0);
      trainer.caller.write(trainer.gradients[i], gradient);
      if (!setup.gives_norms) continue;
      trainer.caller.write(trainer.norms[i],
                           encode({norm(decode(gradient, setup.format))}, Format::fp32));
    }
    trainer.caller.finish();
  }

  offstep_status step(int number) {
    for (int left = number / 2; left >= 0; --left) {
      OK(offstep_set_accumulating(trainer.optimizer, left));
      for (int i = 0; i < trainer.count(); ++i) {
        if (const offstep_status status = give(i)) return status;
      }
    }
    return trainer.step();
  }

  static constexpr int kSteps = 3;
  Trainer trainer;

 private:
  offstep_status give(int i) const {
    void* stream = trainer.caller.stream();
    if (!trainer.setup.gives_norms)
      return offstep_gradient_ready(trainer.optimizer, i, trainer.gradients[i], stream);
    const auto* norm = reinterpret_cast<const float*>(trainer.norms[i]);
    return offstep_gradient_ready_with_norm(trainer.optimizer, i, trainer.gradients[i], norm,
                                            stream);
  }
};

// `whole` has the host's state after each number of steps. Returns false once no call fails.
bool outlives_a_fault(const Setup& setup, const cuda_double::Settings& settings,
                      const std::vector<Snapshot>& whole) {
  cuda_double::configure({.most_delay_microseconds = 0});
  FaultyRun run(setup);
  cuda_double::configure(settings);
  offstep_status status = OFFSTEP_OK;
  for (int step = 0; step < FaultyRun::kSteps && status == OFFSTEP_OK; ++step)
    status = run.step(step);
  const bool injected = cuda_double::failure_was_injected();
  cuda_double::configure({});

  REQUIRE((status == OFFSTEP_OK || status == OFFSTEP_DEVICE_ERROR));
  if (offstep_get_step_counts(run.trainer.optimizer, nullptr, 0) != OFFSTEP_OK) {
    REQUIRE(offstep_last_error() == doctest::Contains("only part of it took the last step"));
    return true;
  }
  const Snapshot state = run.trainer.host_state();
  REQUIRE((state == whole.at(status == OFFSTEP_OK ? FaultyRun::kSteps : state.steps[0])));
  return injected;
}

}  // namespace

TEST_SUITE_BEGIN("double");

TEST_CASE("running clipping gives the same bits whatever the delays, threads and buckets") {
  const RestoreSettings restore;
  for (const bool gives_norms : {false, true}) {
    const Snapshot expected = after_advances(clipped_model(kInPlace, gives_norms, {.threads = 1}));
    for (int seed = 0; seed < 6; ++seed) {
      cuda_double::configure(
          {.seed = static_cast<std::uint64_t>(seed), .most_delay_microseconds = 1 << (2 * seed)});
      Setup setup = clipped_model(seed == 0 ? kStreamed : kGpu, gives_norms, {.threads = 1 + seed});
      setup.bucket_bytes = seed % 2 == 0 ? 1 : 40000;
      CHECK((after_advances(setup) == expected));
    }
  }
}

TEST_CASE("running clipping spans tensors on every GPU and on the host") {
  const std::vector<std::int64_t> sizes(2 * (1 + static_cast<std::size_t>(gpu_count())), 70001);
  Setup setup = clipped_model(kInPlace, false);
  setup.sizes = sizes;
  Trainer plain(setup);
  OK(offstep_set_running_limit(plain.optimizer, 1));
  plain.train(2);
  const Snapshot expected = plain.snapshot();

  std::vector<std::unique_ptr<Caller>> callers;
  setup.route = kGpu;
  setup.sizes.clear();
  Trainer mixed(setup);
  OK(offstep_set_running_limit(mixed.optimizer, 1));
  for (int device = OFFSTEP_HOST; device < gpu_count(); ++device) {
    callers.push_back(std::make_unique<Caller>(device));
    OK(offstep_set_stream(mixed.optimizer, device, callers.back()->stream()));
  }
  const auto caller_of = [&](int i) -> Caller& { return *callers[i % callers.size()]; };
  const auto placed = [&](int i, const Bytes& contents) {
    std::byte* memory = caller_of(i).allocate(contents.size());
    caller_of(i).write(memory, contents);
    return memory;
  };
  std::vector<offstep_tensor> tensors;
  for (int i = 0; i < plain.count(); ++i) {
    tensors.emplace_back(plain.describe(i)).device = caller_of(i).device();
    tensors[i].weights = placed(i, plain.initial_weights(i));
  }
  OK(offstep_add_tensors(mixed.optimizer, tensors.data(), tensors.size()));
  for (int round = 0; round < 2; ++round) {
    caller_of(plain.count() - 1).stall(20'000);  // every other tensor's scale waits for that one
    for (int i = plain.count() - 1; i >= 0; --i) {
      OK(offstep_gradient_ready(mixed.optimizer, i, placed(i, plain.gradient(i, round)),
                                caller_of(i).stream()));
    }
    if (round == 0) OK(mixed.step());
  }
  offstep_destroy(std::exchange(mixed.optimizer, nullptr));  // in mid-step, which completes it
  for (int i = 0; i < plain.count(); ++i) {
    const auto* weights = static_cast<const std::byte*>(tensors[i].weights);
    CHECK((caller_of(i).read(weights, plain.bytes(i)) == expected.weights[i]));
  }
}

TEST_CASE("a driver error never hangs a step in backward, or leaves gradients in the moments") {
  const RestoreSettings restore;
  // Under a sanitizer each try takes long, so tools/dev test then asks for a sample.
  const int stride = std::getenv("OFFSTEP_TEST_SAMPLE") != nullptr ? 61 : 7;
  for (Setup setup : {clipped_model(kGpu, true), clipped_model(kGpu, false),
                      ring_model(kGpu, {.master_weights = true})}) {
    setup.sizes = {66000, 16384, 10};
    std::vector<Snapshot> whole;
    {
      FaultyRun run(setup);
      whole.push_back(run.trainer.host_state());
      for (int step = 0; step < FaultyRun::kSteps; ++step) {
        OK(run.step(step));
        whole.push_back(run.trainer.host_state());
      }
    }
    cuda_double::Settings settings{.most_delay_microseconds = 20};
    for (bool more = true; more;) {
      settings.seed = settings.failing_call += stride;
      settings.failure_is_sticky = !settings.failure_is_sticky;
      INFO("clipping ", setup.clipping, ", norms ", setup.gives_norms, ", call ", settings.seed);
      more = outlives_a_fault(setup, settings, whole);
      require_clean();
    }
    CHECK(settings.failing_call > 100);
  }
}

TEST_CASE("a first step that fails before its update has begun leaves the moments empty") {
  const RestoreSettings restore;
  for (const char* call : {"cuStreamIsCapturing", "cuMemcpyDtoHAsync"}) {
    Trainer trainer(clipped_model(kGpu, true));
    const Snapshot fresh = trainer.host_state();
    OK(trainer.give(0, trainer.gradient(0, 0)));
    OK(offstep_wait(trainer.optimizer));
    cuda_double::configure({.failing_call = 1, .failing_name = call});
    CHECK(trainer.step() == OFFSTEP_DEVICE_ERROR);
    CHECK((trainer.host_state() == fresh));
  }
}

TEST_CASE("state is not given out as whole if the device fails while sums wait for step()") {
  const RestoreSettings restore;
  Trainer trainer(ring_model(kGpu));
  trainer.accumulate(0);
  OK(trainer.give(0, trainer.gradient(0, 1)));
  OK(offstep_wait(trainer.optimizer));
  cuda_double::configure({.failing_call = 1, .failing_name = "cuStreamIsCapturing"});
  CHECK(trainer.step() == OFFSTEP_DEVICE_ERROR);
  REFUSED(offstep_get_step_counts(trainer.optimizer, nullptr, 0), OFFSTEP_DEVICE_ERROR,
          "only part of it took the last step");
}

TEST_SUITE_END();
