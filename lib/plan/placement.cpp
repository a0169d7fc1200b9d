#include "lib/plan/placement.h"

#include "lib/base/error.h"

namespace offstep {
namespace {

void require_inside(const TensorSpec& shard, bool has_ranks) {
  if (shard.first_element < 0 || shard.first_element > shard.total_elements - shard.element_count) {
    fail(Fault::invalid_argument, shard.name, " has ", shard.element_count,
         " elements from first_element ", shard.first_element, ", which total_elements ",
         shard.total_elements, " cannot hold");
  }
  if (!has_ranks && shard.element_count != shard.total_elements) {
    fail(Fault::invalid_argument, shard.name,
         " is a shard, so its norm needs the other ranks. Set config.ranks");
  }
}

}  // namespace

std::vector<TensorSpec> placed(std::span<const TensorSpec> specs, const Options& options,
                               std::optional<RankPosition> position, std::int64_t earlier_bytes) {
  std::vector<TensorSpec> all(specs.begin(), specs.end());
  std::int64_t room = kMaxElements;
  for (TensorSpec& spec : all) {
    if (spec.paged && position) {
      fail(Fault::invalid_argument, spec.name,
           " is paged, so the ranks cannot train it. Freeze it, or keep it on the device");
    }
    if (spec.element_count < 0) {
      fail(Fault::invalid_argument, spec.name, " has a negative element_count");
    }
    const bool whole = spec.total_elements == -1;
    if (whole) spec.total_elements = spec.element_count;
    if (spec.total_elements < 0) {
      fail(Fault::invalid_argument, spec.name, " has a negative total_elements");
    }
    if ((room -= spec.total_elements) < 0) {
      fail(Fault::out_of_memory, spec.name, " has ", spec.total_elements,
           " elements, which no machine can hold");
    }
    require_inside(spec, position.has_value());
    if (spec.shape.empty()) spec.shape = text("[", spec.total_elements, "]");
    if (whole && position) {
      const Range slice = slice_of(spec.total_elements, *position, options.slices_whole_blocks());
      spec.first_element = slice.first;
      spec.element_count = slice.count;
      spec.sliced = true;
    }
    earlier_bytes += spec.bytes();
  }
  // The staging slots of such a model are not much smaller than all of its gradients.
  constexpr std::int64_t kSmallModelBuckets = 6;
  for (TensorSpec& spec : all)
    spec.in_small_model = earlier_bytes / kSmallModelBuckets <= options.bucket_bytes;
  return all;
}

}  // namespace offstep
