// Times the passes over gradients that come before a step, each beside its own memory roof.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <future>

#include "lib/base/numbers.h"
#include "lib/engine/engine.h"

namespace {

using namespace offstep;

constexpr std::int64_t kParams = std::int64_t{1} << 27;
constexpr int kRounds = 21;

// Reads every cache line of one node's part of the gradient, and may dirty each of its sum.
struct RoofJob final : host::Job {
  const std::byte* gradient = nullptr;
  bool adds = false;
  std::int64_t ahead = 0;
  std::vector<const Piece*> pieces;
  std::promise<void> done;

  std::int64_t task_count() const override { return std::ssize(pieces); }

  void run(std::int64_t task) noexcept override {
    const Piece& piece = *pieces[task];
    const std::byte* from = gradient + piece.tensor->spec.caller_offset(piece.first);
    std::byte* sum = adds ? piece.host(kGradient) : nullptr;
    const std::int64_t bytes = piece.bytes();
    for (std::int64_t at = 0; at < bytes; at += 64) {
      __builtin_prefetch(from + at + ahead);
      static_cast<void>(*static_cast<const volatile std::byte*>(from + at));
      if (sum == nullptr) continue;
      __builtin_prefetch(sum + at + ahead);
      volatile std::byte& first = sum[at];
      first = std::byte{first};
    }
  }

  void finish() noexcept override { std::promise<void>(std::move(done)).set_value(); }
};

template <class Action>
double seconds_of(Action action) {
  const double start = now_seconds();
  action();
  return now_seconds() - start;
}

double roof_seconds(Engine& engine, const std::byte* gradient, bool adds, std::int64_t ahead) {
  std::deque<RoofJob> jobs(engine.pool().node_count());
  for (const Piece& piece : engine.state(0).pieces) jobs[piece.node].pieces.push_back(&piece);
  std::vector<std::future<void>> running;
  return seconds_of([&] {
    for (int node = 0; node < std::ssize(jobs); ++node) {
      if (jobs[node].pieces.empty()) continue;
      jobs[node].gradient = gradient;
      jobs[node].adds = adds;
      jobs[node].ahead = ahead;
      running.push_back(jobs[node].done.get_future());
      engine.pool().submit(node, jobs[node]);
    }
    for (auto& job : running) job.wait();
  });
}

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void time_pass(const char* name, Format format, GradientMode mode) {
  const std::int64_t bytes = kParams * size_of(format);
  const host::Slab weights(bytes);
  const host::Slab gradients(bytes);
  std::ranges::fill(gradients.bytes(), std::byte{0x3C});  // a small, normal number in every format
  const std::byte* gradient = gradients.bytes().data();
  Engine engine({.gradients = mode}, nullptr);
  engine.set_group(0, {});
  const TensorSpec tensor{.name = "weights",
                          .weights = weights.bytes().data(),
                          .element_count = kParams,
                          .format = format};
  engine.add_tensors({&tensor, 1});
  const bool adds = mode == GradientMode::offloaded;
  const auto pass = [&] {
    const void* given = gradient;
    if (!adds) return static_cast<void>(engine.gradient_norm({&given, 1}));
    engine.gradient_ready(0, {gradient, nullptr});
    engine.wait();
  };
  pass();
  std::vector<double> passes;
  std::vector<double> near;
  std::vector<double> far;
  for (int round = 0; round < kRounds; ++round) {
    passes.push_back(seconds_of(pass));
    near.push_back(roof_seconds(engine, gradient, adds, 256));
    far.push_back(roof_seconds(engine, gradient, adds, 2048));
  }
  const double seconds = median_of(passes);
  const double roof = std::min(median_of(near), median_of(far));
  std::printf("| %s, %s | %.1f ms | %.1f ms | %.0f%% |\n", name, name_of(format), seconds * 1e3,
              roof * 1e3, 100 * roof / seconds);
}

}  // namespace

int main() try {
  std::puts("| Pass | Time | Roof | Share of the roof |\n|---|---|---|---|");
  for (const Format format : {Format::bf16, Format::fp32}) {
    time_pass("The norm", format, GradientMode::at_step);
    time_pass("Adding a micro-batch, with its norm", format, GradientMode::offloaded);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
