#include "tools/offload-bench/roof.h"

#include <deque>
#include <future>

#include "lib/base/numbers.h"

namespace offstep::bench {
namespace {

struct RoofJob final : host::Job {
  const simd::Target* target = nullptr;
  std::vector<simd::UpdateSpans> spans;
  std::promise<void> done;

  std::int64_t task_count() const override { return std::ssize(spans); }
  void run(std::int64_t task) noexcept override { target->roof(spans[task]); }
  void finish() noexcept override { std::promise<void>(std::move(done)).set_value(); }
};

double time_pass(Engine& engine, const Tensor& tensor, const std::byte* gradient) {
  std::deque<RoofJob> jobs(engine.pool().node_count());
  for (const Piece& piece : tensor.pieces) {
    jobs[piece.node].target = &engine.target();
    jobs[piece.node].spans.push_back({simd::WeightFormat::bf16, Format::bf16, Format::bf16,
                                      tensor.spec.weights + 2 * piece.first, nullptr,
                                      gradient + 2 * piece.first, tensor.host(kExpAvg, piece.first),
                                      tensor.host(kExpAvgSq, piece.first), nullptr,
                                      piece.count / simd::kLineElements * simd::kLineElements});
  }
  std::vector<std::future<void>> running;
  running.reserve(jobs.size());
  const double start = now_seconds();
  for (int node = 0; node < std::ssize(jobs); ++node) {
    if (jobs[node].spans.empty()) continue;
    running.push_back(jobs[node].done.get_future());
    engine.pool().submit(node, jobs[node]);
  }
  for (auto& job : running) job.wait();
  return now_seconds() - start;
}

}  // namespace

double roof_seconds(Engine& engine, int index, const std::byte* gradient) {
  const Tensor& tensor = engine.state(index);
  return (time_pass(engine, tensor, gradient) + time_pass(engine, tensor, gradient)) / 2;
}

}  // namespace offstep::bench
