#include "tools/offload-bench/muon.h"

#include <algorithm>

#include "lib/plan/precision.h"

namespace offstep::bench {

MuonShare muon_share(const Job& job) {
  constexpr double kIterations = 5;
  MuonShare share;
  std::vector<std::int64_t> embeddings = {job.sizes.embedding, job.sizes.head};
  for (const std::int64_t count : job.trained()) {
    const auto embedding = std::ranges::find(embeddings, count);
    const bool is_matrix = job.uses_muon && embedding == embeddings.end() &&
                           count > job.shape.width && count >= kSmallElements;
    if (embedding != embeddings.end()) embeddings.erase(embedding);
    share.is_matrix.push_back(is_matrix);
    if (!is_matrix) continue;
    // Each iteration has two products of the matrix's size, and one of its shorter side's square.
    const auto side = static_cast<double>(std::min(job.shape.width, count / job.shape.width));
    share.flops += kIterations * (4 * side * static_cast<double>(count) + 2 * side * side * side);
    share.params += count;
    share.largest = std::max(share.largest, count);
  }
  return share;
}

std::int64_t muon_working_bytes(const MuonShare& share, const NamedMode& mode) {
  constexpr std::int64_t kBf16Bytes = 2;
  constexpr std::int64_t kWorkBytes = 20;  // fp32 weights, gradient and update, and bf16 products
  const std::int64_t carried = kMuonStateBytes + (mode.pages ? kBf16Bytes : 0) +
                               (mode.gradients == GradientMode::at_step ? 0 : kBf16Bytes);
  return (3 * carried + kWorkBytes) * share.largest;
}

}  // namespace offstep::bench
