#include "lib/plan/layout.h"

#include <algorithm>
#include <utility>

#include "lib/base/numbers.h"

namespace offstep {
namespace {

// Long enough to hide a task's start, short enough to share a bucket among many threads.
constexpr std::int64_t kMaxPieceElements = std::int64_t{1} << 16;
// Long enough that a stripe of the narrowest array fills several huge pages.
constexpr std::int64_t kMaxStripeElements = std::int64_t{1} << 23;
// Arrays exactly 2^28 bytes apart evict each other from the L1 cache of AMD Zen cores, which makes
// the step three times slower. An odd number of pages and lines keeps them out of step.
constexpr std::int64_t kStaggerBytes = 4096 + 17 * 64;

SlabKind slab_of(std::size_t array, const TensorSpec& tensor, const Precision& precision) {
  if (array == kWeights) return kTransferSlab;
  if (array != kGradient) return kStateSlab;
  const bool is_copied = precision.gradient == tensor.format || tensor.external;
  return precision.streamed && is_copied ? kTransferSlab : kSumSlab;
}

// Assigns runs of pieces to NUMA nodes, in proportion to their threads.
class Stripes {
 public:
  Stripes(std::span<const int> node_threads, std::int64_t element_count)
      : threads_(node_threads),
        dealt_(node_threads.size()),
        length_(std::min(kMaxStripeElements, element_count / (4 * std::ssize(node_threads)))) {}

  int node_for(std::int64_t element_count) {
    if (left_ <= 0) {
      for (std::size_t node = 0; node < threads_.size(); ++node) {
        if (threads_[node] == 0) continue;
        if (threads_[node_] == 0 || load(node) < load(node_)) node_ = node;
      }
      left_ = length_;
    }
    left_ -= element_count;
    dealt_[node_] += element_count;
    return static_cast<int>(node_);
  }

 private:
  std::int64_t load(std::size_t node) const { return dealt_[node] / threads_[node]; }

  std::span<const int> threads_;
  std::vector<std::int64_t> dealt_;
  std::int64_t length_;
  std::int64_t left_ = 0;
  std::size_t node_ = 0;
};

void add_range(std::vector<NodeRange>& ranges, const NodeRange& range) {
  if (!ranges.empty()) {
    NodeRange& last = ranges.back();
    if (last.start.slab == range.start.slab && last.node == range.node) {
      last.bytes = range.start.offset + range.bytes - last.start.offset;
      return;
    }
  }
  ranges.push_back(range);
}

void place_array(std::size_t array, std::span<const TensorSpec> tensors, Layout& layout) {
  std::array<bool, kSlabKinds> started{};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    TensorLayout& tensor = layout.tensors[i];
    const std::int64_t element_bytes = tensor.precision.element_bytes[array];
    if (element_bytes == 0) continue;
    const SlabKind slab = slab_of(array, tensors[i], tensor.precision);
    std::int64_t& end = layout.slab_bytes[slab];
    if (!std::exchange(started[slab], true)) end += kStaggerBytes;
    // Small tensors lie end to end, so that neighbours on the device go in one copy.
    end = round_up(end, tensors[i].element_count < kSmallElements ? element_bytes : 64);
    tensor.arrays[array] = {slab, end};
    for (const PieceRange& piece : tensor.pieces) {
      add_range(layout.node_ranges, {{slab, end}, piece.count * element_bytes, piece.node});
      end += piece.count * element_bytes;
    }
    end =
        tensor.arrays[array].offset + tensor.precision.array_bytes(array, tensors[i].element_count);
  }
}

}  // namespace

std::int64_t piece_elements(Format format, const Options& options) {
  const std::int64_t blocks = options.bucket_bytes / size_of(format) / simd::kNormElements;
  return std::clamp(blocks * simd::kNormElements, simd::kNormElements, kMaxPieceElements);
}

std::int64_t largest_piece_bytes(const Options& options) {
  return piece_elements(Format::bf16, options) * size_of(Format::fp32);
}

std::vector<int> choose_nodes(std::span<const NodeCapacity> nodes, std::optional<int> nearest,
                              std::int64_t bytes) {
  const auto home = std::ranges::find(nodes, nearest.value_or(-2), &NodeCapacity::os_index);
  std::vector<int> all;
  std::vector<int> near;
  std::int64_t room = 0;
  for (const NodeCapacity& node : nodes) {
    const bool is_near = home != nodes.end() && node.socket == home->socket;
    all.push_back(node.threads);
    near.push_back(is_near ? node.threads : 0);
    if (is_near) room += node.memory_bytes / 4 * 3;
  }
  return bytes < room ? near : all;
}

Layout plan_layout(std::span<const TensorSpec> tensors, const Options& options,
                   std::span<const int> node_threads) {
  std::int64_t element_count = 0;
  for (const TensorSpec& tensor : tensors) element_count += tensor.element_count;
  Stripes stripes(node_threads, element_count);

  Layout layout{};
  for (const TensorSpec& tensor : tensors) {
    std::vector<PieceRange> pieces;
    const std::int64_t length = piece_elements(tensor.format, options);
    for (std::int64_t first = 0; first < tensor.element_count; first += length) {
      const std::int64_t count = std::min(length, tensor.element_count - first);
      pieces.push_back({first, count, stripes.node_for(count)});
    }
    layout.tensors.push_back({choose_precision(tensor, options), {}, std::move(pieces)});
  }
  for (std::size_t array = 0; array < kArrayCount; ++array) place_array(array, tensors, layout);
  return layout;
}

Layout plan_sums(std::span<const TensorSpec> tensors, std::vector<TensorLayout> laid_out) {
  Layout layout{.tensors = std::move(laid_out), .slab_bytes = {}, .node_ranges = {}};
  for (TensorLayout& tensor : layout.tensors)
    tensor.precision.element_bytes[kGradient] = size_of(tensor.precision.gradient);
  place_array(kGradient, tensors, layout);
  return layout;
}

StagingPlan plan_staging(std::span<const TensorSpec> tensors, const Options& options,
                         std::int64_t earlier_model_bytes) {
  constexpr std::int64_t kFewestSlots = 4;
  if (!options.mode().arrives_in_backward) return {};
  bool streams = false;
  std::int64_t streamed_bytes = earlier_model_bytes;
  std::int64_t kept_bytes = 0;
  std::int64_t external_bytes = 0;  // whose gradients never wait for the workers
  for (const TensorSpec& tensor : tensors) {
    const Precision precision = choose_precision(tensor, options);
    if (!precision.streamed) continue;
    streams = true;
    streamed_bytes += tensor.bytes();
    if (tensor.external) external_bytes += tensor.bytes();
    kept_bytes += precision.array_bytes(kGradient, tensor.element_count);
  }
  if (!streams) return {};
  // The fewest slots take under 0.2 bytes for each bf16 parameter, and each holds any piece.
  const std::int64_t share =
      std::min(3 * streamed_bytes / (32 * kFewestSlots), options.bucket_bytes);
  const auto piece_bytes = [&](Format format) {
    return piece_elements(format, options) * size_of(format);
  };
  const std::int64_t slot_bytes =
      round_up(std::max({share, piece_bytes(Format::bf16), piece_bytes(Format::fp32)}), 64);
  // Without arrays, the slots are all the backlog that can wait for forward. They get 0.39, or
  // 0.3 in a paged model, whose size is limited by host memory alone.
  const bool pages = std::ranges::any_of(tensors, [](const auto& x) { return x.paged != nullptr; });
  const std::int64_t ring_bytes =
      (pages ? 30 : 39) * (streamed_bytes - external_bytes) / 200 - kept_bytes;
  return {slot_bytes, std::max(kFewestSlots, ring_bytes / slot_bytes)};
}

std::int64_t host_bytes_for(std::span<const TensorSpec> tensors, const Options& options) {
  std::int64_t bytes = plan_staging(tensors, options).bytes();
  for (const TensorSpec& tensor : tensors) {
    bytes += choose_precision(tensor, options).bytes_for(tensor.element_count);
  }
  return bytes;
}

}  // namespace offstep
