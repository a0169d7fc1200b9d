// What only the test double can show: broken CUDA rules, and injected faults.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>

#include "lib/base/error.h"
#include "test/cpp/support/on_double.h"

using namespace reference;
using doctest::Contains;

namespace {

doctest::String caught() {
  return joined(cuda_double::take_violations()).c_str();
}

Snapshot plain_run(const Setup& like, int rounds) {
  Trainer trainer({.sizes = like.sizes});
  trainer.train(rounds);
  return trainer.snapshot();
}

// Runs two steps with one driver call failing. Returns false once there is no such call.
bool survives_a_fault(const Setup& setup, const cuda_double::Settings& settings) {
  const std::array whole = {plain_run(setup, 0), plain_run(setup, 1), plain_run(setup, 2)};
  cuda_double::configure({.most_delay_microseconds = 0});
  Trainer trainer(setup, false);
  for (int i = 0; i < trainer.count(); ++i)
    trainer.caller.write(trainer.gradients[i], trainer.gradient(i, 0));
  std::vector<std::byte*> second;
  for (int i = 0; i < trainer.count(); ++i) {
    second.push_back(trainer.caller.allocate(trainer.bytes(i)));
    trainer.caller.write(second[i], trainer.gradient(i, 1));
  }
  trainer.caller.finish();

  // From here on every driver call is offstep's.
  cuda_double::configure(settings);
  offstep_status status = trainer.open();
  const bool opened = status == OFFSTEP_OK;
  for (const auto& gradients : {trainer.gradients, second}) {
    for (int i = 0; i < trainer.count() && status == OFFSTEP_OK; ++i) {
      if (setup.mode == Mode::at_step) {
        trainer.given[i] = gradients[i];
      } else {
        status =
            offstep_gradient_ready(trainer.optimizer, i, gradients[i], trainer.caller.stream());
      }
    }
    if (status == OFFSTEP_OK) status = trainer.step();
  }
  const bool injected = cuda_double::failure_was_injected();
  const std::string error = offstep_last_error();
  // A real context stays lost. If this one came back while buckets were still in flight, the copies
  // that it had dropped would pass for done.
  if (opened && status != OFFSTEP_OK) offstep_get_step_counts(trainer.optimizer, nullptr, 0);
  cuda_double::configure({});

  if (status == OFFSTEP_OK) {  // the call was one that can be done without
    REQUIRE(trainer.snapshot() == whole[2]);
    return injected;
  }
  REQUIRE(status == OFFSTEP_DEVICE_ERROR);
  REQUIRE(error.c_str() == Contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
  if (!opened) return true;
  if (offstep_get_step_counts(trainer.optimizer, nullptr, 0) != OFFSTEP_OK) {
    REQUIRE(offstep_last_error() == Contains("only part of it took the last step"));
    return true;
  }
  const Snapshot state = trainer.host_state();
  REQUIRE(state.steps == whole.at(state.steps[0]).steps);
  REQUIRE(state.exp_avg == whole.at(state.steps[0]).exp_avg);
  return true;
}

}  // namespace

TEST_SUITE_BEGIN("double");

TEST_CASE("an error in any driver call is reported, with the state whole or known not to be") {
  // Under a sanitizer each try takes long, so tools/dev test then asks for a sample.
  const int stride = std::getenv("OFFSTEP_TEST_SAMPLE") != nullptr ? 7 : 1;
  for (const Mode mode : {Mode::at_step, Mode::offloaded, Mode::in_backward}) {
    for (const bool sticky : {false, true}) {
      const Setup setup{.route = kGpu, .mode = mode, .bucket_bytes = 1, .sizes = {9000, 10}};
      cuda_double::Settings settings{.most_delay_microseconds = 20, .failure_is_sticky = sticky};
      bool more = true;
      while (more) {
        settings.seed = settings.failing_call += stride;
        INFO("mode ", mode, ", sticky ", sticky, ", call ", settings.failing_call);
        more = survives_a_fault(setup, settings);
        require_clean();
      }
      CHECK(settings.failing_call > 100);
    }
  }
}

TEST_CASE("after an error in mid-step, every later step fails with it") {
  const RestoreSettings restore;
  Trainer trainer({.route = kGpu, .mode = Mode::offloaded});
  trainer.train(1);
  trainer.backward(1);
  OK(offstep_wait(trainer.optimizer));
  cuda_double::configure({.failing_call = 2, .failing_name = "cuMemcpyHtoDAsync"});
  for (int attempt = 0; attempt < 2; ++attempt) {
    REFUSED(trainer.step(), OFFSTEP_DEVICE_ERROR, "GPU 0 failed to copy from the host");
  }
  REFUSED(offstep_before_use(trainer.optimizer, 0), OFFSTEP_DEVICE_ERROR, "cannot step again");
  const Snapshot expected = plain_run(trainer.setup, 2);
  CHECK(trainer.host_state().exp_avg_sq == expected.exp_avg_sq);
  offstep_state state{};
  state.size = sizeof state;
  OK(offstep_get_state(trainer.optimizer, 1, &state));
  CHECK(std::memcmp(state.weights, expected.weights[1].data(), trainer.bytes(1)) == 0);
}

TEST_CASE("another GPU's stream is refused, and the optimizer goes on with the right one") {
  Caller other(1);
  Trainer trainer({.route = kGpu, .mode = Mode::offloaded});
  REFUSED(offstep_gradient_ready(trainer.optimizer, 0, trainer.gradients[0], other.stream()),
          OFFSTEP_DEVICE_ERROR, "is it this GPU's?");
  trainer.backward(0);
  OK(offstep_set_stream(trainer.optimizer, 0, other.stream()));
  REFUSED(trainer.step(), OFFSTEP_DEVICE_ERROR, "is it this GPU's?");
  CHECK(cuda_double::take_violations().size() == 2);
  OK(offstep_set_stream(trainer.optimizer, 0, trainer.caller.stream()));
  OK(trainer.step());
  CHECK(trainer.snapshot() == plain_run(trainer.setup, 1));
}

TEST_CASE("where pinning fails, a warning says so and the bits are the same") {
  const RestoreSettings restore;
  cuda_double::configure({.largest_registration_bytes = 0});
  for (const Mode mode : {Mode::at_step, Mode::offloaded}) {
    Trainer trainer({.route = kGpu, .mode = mode, .bucket_bytes = 0, .sizes = {2'500'000, 77}});
    trainer.train(2);
    CHECK(trainer.snapshot() == plain_run(trainer.setup, 2));
    CHECK(trainer.stats().pinned_bytes == 0);
    CHECK(trainer.warnings.at(0).c_str() == Contains("cannot pin"));
  }
}

TEST_CASE("a driver that refuses large ranges pins everything in pieces") {
  const RestoreSettings restore;
  cuda_double::configure({.largest_registration_bytes = 700'000});
  for (const Mode mode : {Mode::at_step, Mode::offloaded, Mode::in_backward}) {
    Trainer trainer({.route = kGpu, .mode = mode, .bucket_bytes = 0, .sizes = {1'000'000, 77}});
    trainer.train(2);
    CHECK(trainer.snapshot() == plain_run(trainer.setup, 2));
    CHECK(trainer.stats().pinned_bytes > 4'000'000);
    CHECK(trainer.warnings.empty());
  }
}

TEST_CASE("under a cap on pinned memory most of the cap is used, and a warning says how much") {
  const RestoreSettings restore;
  constexpr std::int64_t kOthersBytes = 16 << 20;  // two bounce buffers, and the caller's own
  for (const std::int64_t room : {1'500'000, 2'097'152, 3'500'000}) {
    Trainer trainer({.route = kGpu, .bucket_bytes = 0, .sizes = {1'000'000, 77}}, false);
    cuda_double::configure({.most_pinned_bytes = static_cast<std::size_t>(kOthersBytes + room)});
    OK(trainer.open());
    cuda_double::configure({});
    const std::int64_t pinned = trainer.stats().pinned_bytes;
    CHECK(pinned > room * 8 / 10);
    CHECK(pinned < room * 95 / 100);  // some is left for others
    CHECK(trainer.warnings.at(0).c_str() == Contains("of the 4.01 MB"));
    CHECK(trainer.warnings.at(0).c_str() ==
          Contains((offstep::bytes_text(pinned) + " is pinned").c_str()));
    trainer.train(2);
    CHECK(trainer.snapshot() == plain_run(trainer.setup, 2));
  }
}

TEST_CASE("any delays give the same bits") {
  const RestoreSettings restore;
  const Snapshot expected = plain_run({}, 2);
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    cuda_double::configure({.seed = seed, .most_delay_microseconds = 1 << seed});
    Trainer trainer({.route = kGpu, .mode = static_cast<Mode>(seed % 3)});
    trainer.options.overlap = 1;
    trainer.train(2);
    CHECK(trainer.snapshot() == expected);
  }
}

TEST_CASE("weights come back in the order asked for, and a tensor waits only for its own") {
  const RestoreSettings restore;
  Trainer trainer({.route = kGpu, .mode = Mode::offloaded, .sizes = {2'000'000, 16384}});
  trainer.train(1);
  trainer.backward(1);
  OK(offstep_wait(trainer.optimizer));
  const std::int32_t first = 1;
  OK(offstep_set_order(trainer.optimizer, &first, 1));
  cuda_double::configure({.link_bytes_per_second = 4e6});  // a second for the large tensor
  trainer.options.overlap = 1;
  OK(trainer.step());
  OK(offstep_before_use(trainer.optimizer, 1));
  const double first_back = trainer.stats().upload_seconds;
  OK(offstep_wait(trainer.optimizer));
  CHECK(first_back < trainer.stats().upload_seconds);
}

TEST_CASE("the caller's current context is left as it was") {
  Trainer trainer({.route = kGpu}, false);
  CUcontext other = nullptr;
  CUcontext current = nullptr;
  cuDevicePrimaryCtxRetain(&other, 1);
  cuCtxPushCurrent(other);
  OK(trainer.open());
  trainer.train(1);
  cuCtxPopCurrent(&current);
  cuDevicePrimaryCtxRelease(1);
  CHECK(current == other);
}

TEST_CASE("memory of another GPU, or too short for its tensor, is refused") {
  Caller other(1);
  Trainer trainer({.route = kGpu});
  std::byte* short_one = trainer.caller.allocate(256);
  trainer.caller.allocate(256);  // in which the tensor would end
  REFUSED(offstep_set_weights(trainer.optimizer, 3, other.allocate(260)), OFFSTEP_INVALID_ARGUMENT,
          "another GPU");
  REFUSED(offstep_set_weights(trainer.optimizer, 3, short_one), OFFSTEP_INVALID_ARGUMENT,
          "its allocation ends before");
}

TEST_CASE("the double catches what it should") {
  Caller caller(0);
  Caller other(1);
  auto* stream = static_cast<CUstream>(caller.stream());
  const auto memory = reinterpret_cast<CUdeviceptr>(caller.allocate(256));
  caller.allocate(256);
  Bytes pageable(512);
  cuMemcpyDtoHAsync(pageable.data(), memory, 8, stream);
  CHECK(caught() == Contains("no current context"));

  CUcontext context = nullptr;
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxPushCurrent(context);
  cuMemcpyDtoHAsync(pageable.data(), memory, 8, stream);
  CHECK(caught() == Contains("not pinned"));
  cuStreamSynchronize(static_cast<CUstream>(other.stream()));
  CHECK(caught() == Contains("another context"));
  cuLaunchHostFunc(
      stream, [](void*) { cuInit(0); }, nullptr);
  caller.finish();
  CHECK(caught() == Contains("from a host function"));

  void* pinned = nullptr;
  CUdeviceptr freed = 0;
  cuMemHostAlloc(&pinned, 512, 0);
  cuMemcpyDtoHAsync(pinned, memory, 512, stream);
  CHECK(caught() == Contains("leaves its allocation"));
  cuMemAlloc(&freed, 8);
  std::atomic<bool> go = false;
  cuLaunchHostFunc(
      stream, [](void* flag) { static_cast<std::atomic<bool>*>(flag)->wait(false); }, &go);
  cuMemcpyDtoHAsync(pinned, freed, 8, stream);
  cuMemFree(freed);
  go = true;
  go.notify_one();
  caller.finish();
  CHECK(caught() == Contains("freed under a copy"));
  CHECK(joined(cuda_double::leaks()).c_str() == Contains("1 pinned ranges"));
  cuMemFreeHost(pinned);
  cuCtxPopCurrent(&context);
  cuDevicePrimaryCtxRelease(0);
}

TEST_CASE("the double's device memory faults when the host touches it") {
  Caller caller(0);
  const volatile std::byte* memory = caller.allocate(8);
  const pid_t child = fork();
  if (child == 0) {
    std::signal(SIGSEGV, [](int) { _exit(42); });
    _exit(static_cast<int>(*memory));
  }
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WEXITSTATUS(status) == 42);
}

TEST_SUITE_END();
