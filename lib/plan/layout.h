// Plans where tensors live in slabs, how they are cut, and which node steps each piece.
#pragma once

#include <span>
#include <vector>

#include "lib/plan/precision.h"

namespace offstep {

enum SlabKind : std::size_t {
  kStateSlab,     // master weights and moments, which callers may keep after the engine is gone
  kTransferSlab,  // what is copied to or from the device, and so is pinned
  kSumSlab,       // gradient sums that no copy touches
};
inline constexpr std::size_t kSlabKinds = 3;

// The elements of one piece, and its NUMA node. It starts at a multiple of simd::kNormElements.
struct PieceRange {
  std::int64_t first;
  std::int64_t count;
  int node;
};

// The length of every piece of a tensor but its last, and a size that holds any piece.
std::int64_t piece_elements(Format format, const Options& options);
std::int64_t largest_piece_bytes(const Options& options);

// An address in slabs that have not been allocated yet.
struct SlabOffset {
  SlabKind slab;
  std::int64_t offset;
};

// Where one tensor's arrays lie, and how it is cut into pieces.
struct TensorLayout {
  Precision precision;
  PerArray<SlabOffset> arrays;
  std::vector<PieceRange> pieces;
};

// A run of a slab that is bound to one NUMA node.
struct NodeRange {
  SlabOffset start;
  std::int64_t bytes;
  int node;
};

// The plan of the host memory for some tensors of one device.
struct Layout {
  std::vector<TensorLayout> tensors;
  std::array<std::int64_t, kSlabKinds> slab_bytes;
  std::vector<NodeRange> node_ranges;
};

// The threads and the memory that this process has on one NUMA node.
struct NodeCapacity {
  int os_index, socket, threads;
  std::int64_t memory_bytes;
};

// The threads to use on each node. Copies to a far socket are slower, so state stays on the socket
// of the `nearest` node if it fits there. Otherwise every node is used.
std::vector<int> choose_nodes(std::span<const NodeCapacity> nodes, std::optional<int> nearest,
                              std::int64_t bytes);

// Nodes get work in proportion to `node_threads`, in stripes, so that all are busy at once.
Layout plan_layout(std::span<const TensorSpec> tensors, const Options& options,
                   std::span<const int> node_threads);

// The same for the gradient arrays of tensors that have been laid out without them.
Layout plan_sums(std::span<const TensorSpec> tensors, std::vector<TensorLayout> laid_out);

// The pinned slots that a streamed gradient lands in, if it is to be added to a sum or has no
// array.
struct StagingPlan {
  std::int64_t slot_bytes = 0, slot_count = 0;
  std::int64_t bytes() const { return slot_bytes * slot_count; }
};
StagingPlan plan_staging(std::span<const TensorSpec> tensors, const Options& options,
                         std::int64_t earlier_model_bytes = 0);

// What the tensors cost in host memory, less padding.
std::int64_t host_bytes_for(std::span<const TensorSpec> tensors, const Options& options);

}  // namespace offstep
