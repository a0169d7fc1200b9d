#include "tools/offload-bench/roof.h"

#include <cstring>
#include <deque>
#include <future>

#include "lib/base/numbers.h"

namespace offstep::bench {
namespace {

// Moves the memory of one node's pieces, as their update would.
struct RoofJob final : host::Job {
  const simd::Target* target = nullptr;
  const std::byte* gradient = nullptr;
  std::int64_t prefetch_bytes = 0;
  std::vector<const Piece*> pieces;
  std::promise<void> done;

  std::int64_t task_count() const override { return std::ssize(pieces); }

  void run(std::int64_t task) noexcept override {
    const Piece& piece = *pieces[task];
    const Tensor& tensor = *piece.tensor;
    const std::byte* incoming = gradient + tensor.spec.caller_offset(piece.first);
    const std::size_t bytes = piece.bytes();
    const bool copies = tensor.precision.streamed && tensor.spec.device == kHost;
    simd::UpdateSpans spans = piece.spans();
    if (!tensor.precision.streamed) spans.gradient = incoming;
    if (copies) std::memcpy(piece.host(kGradient), incoming, bytes);
    target->roof(spans, prefetch_bytes);
    if (copies) std::memcpy(piece.caller_weights(), spans.weights, bytes);
  }

  void finish() noexcept override { std::promise<void>(std::move(done)).set_value(); }
};

}  // namespace

Roof::Roof(Engine& engine, const std::byte* gradient) : engine_(engine), gradient_(gradient) {
  constexpr std::int64_t kNear = 256;
  constexpr std::int64_t kFar = 1024;
  int near_wins = 0;
  for (int round = 0; round < 3; ++round) near_wins += seconds_at(kNear) < seconds_at(kFar) ? 1 : 0;
  prefetch_bytes_ = near_wins >= 2 ? kNear : kFar;
}

double Roof::seconds_at(std::int64_t prefetch_bytes) const {
  std::deque<RoofJob> jobs(engine_.pool().node_count());
  for (const Piece& piece : engine_.state(0).pieces) jobs[piece.node].pieces.push_back(&piece);
  std::vector<std::future<void>> running;
  running.reserve(jobs.size());
  const double start = now_seconds();
  for (int node = 0; node < std::ssize(jobs); ++node) {
    if (jobs[node].pieces.empty()) continue;
    jobs[node].target = &engine_.target();
    jobs[node].gradient = gradient_;
    jobs[node].prefetch_bytes = prefetch_bytes;
    running.push_back(jobs[node].done.get_future());
    engine_.pool().submit(node, jobs[node]);
  }
  for (auto& job : running) job.wait();
  return now_seconds() - start;
}

std::int64_t update_bytes(const Precision& precision, Format dtype, std::int64_t element_count) {
  std::int64_t rewritten = size_of(dtype) * element_count;
  for (const Array array : {kMaster, kEma, kExpAvg, kExpAvgSq})
    rewritten += precision.array_bytes(array, element_count);
  return size_of(precision.gradient) * element_count + 2 * rewritten;
}

}  // namespace offstep::bench
