#include "lib/engine/registry.h"

#include <algorithm>
#include <set>

#include "lib/base/error.h"

namespace offstep {
namespace {

using Address = std::pair<int, std::uintptr_t>;

Address address(int device, const std::byte* memory, std::int64_t offset = 0) {
  return {device, reinterpret_cast<std::uintptr_t>(memory) + offset};
}
Address start_of(const TensorSpec* tensor) {
  return address(tensor->device, tensor->weights);
}
Address end_of(const TensorSpec* tensor) {
  return address(tensor->device, tensor->weights, tensor->caller_bytes());
}

void sort_and_require_disjoint(std::vector<const TensorSpec*>& tensors) {
  std::ranges::sort(tensors, {}, start_of);
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    if (start_of(tensors[i]) < end_of(tensors[i - 1])) {
      fail(Fault::invalid_argument, tensors[i - 1]->name, " and ", tensors[i]->name,
           " overlap in memory. Tied weights must be one tensor, given once");
    }
  }
}

void validate(const TensorSpec& tensor, const Options& options) {
  if (tensor.index < 0 || tensor.index > Registry::kMaxIndex) {
    fail(Fault::invalid_argument, "the index of ", tensor.name, " must be from 0 to ",
         Registry::kMaxIndex, ", not ", tensor.index);
  }
  if (tensor.device < kHost) {
    fail(Fault::invalid_argument, tensor.name, " has an invalid device, ", tensor.device);
  }
  if (tensor.device != kHost && options.transfer == Transfer::in_place) {
    fail(Fault::invalid_argument, tensor.name, " is on GPU ", tensor.device,
         ", which transfer=\"in_place\" cannot update. Use transfer=\"auto\"");
  }
  require_valid_pointer(tensor, tensor.weights, "weights");
}

}  // namespace

void require_valid_pointer(const TensorSpec& tensor, const std::byte* memory, const char* what) {
  if (tensor.caller_bytes() == 0) return;
  if (memory == nullptr) {
    fail(Fault::invalid_argument, "the ", what, " pointer of ", tensor.name, " is null");
  }
  if (reinterpret_cast<std::uintptr_t>(memory) % size_of(tensor.format) != 0) {
    fail(Fault::invalid_argument, "the ", what, " pointer of ", tensor.name,
         " is not aligned to its ", size_of(tensor.format), "-byte elements");
  }
}

void Registry::admit(std::span<const TensorSpec> specs, const Options& options) {
  std::set<int> indices;
  std::vector<const TensorSpec*> all = by_address_;
  for (const TensorSpec& spec : specs) {
    validate(spec, options);
    if (find(spec.index) != nullptr || !indices.insert(spec.index).second) {
      fail(Fault::invalid_argument, spec.name, " has index ", spec.index, ", which is taken");
    }
    if (spec.caller_bytes() > 0) all.push_back(&spec);
  }
  sort_and_require_disjoint(all);

  if (!indices.empty()) slots_.resize(std::max<std::size_t>(slots_.size(), *indices.rbegin() + 1));
  by_index_.reserve(by_index_.size() + specs.size());
  in_step_order_.reserve(by_index_.size() + specs.size());
  by_address_.reserve(all.size());
}

void Registry::add(std::vector<std::unique_ptr<Tensor>> tensors) noexcept {
  for (auto& tensor : tensors) {
    by_index_.push_back(tensor.get());
    tensor->turn = static_cast<int>(in_step_order_.size());
    in_step_order_.push_back(tensor.get());
    element_count_ += tensor->spec.element_count;
    bytes_ += tensor->spec.bytes();
    if (tensor->spec.caller_bytes() > 0) by_address_.push_back(&tensor->spec);
    const int index = tensor->spec.index;
    slots_[index] = std::move(tensor);
  }
  std::ranges::sort(by_index_, {}, [](const Tensor* tensor) { return tensor->spec.index; });
  checked_ = false;
}

Tensor* Registry::find(std::int64_t index) const {
  return index >= 0 && index < std::ssize(slots_) ? slots_[index].get() : nullptr;
}

Tensor& Registry::at(std::int64_t index) const {
  Tensor* tensor = find(index);
  if (tensor == nullptr) fail(Fault::invalid_argument, "no tensor has index ", index);
  return *tensor;
}

void Registry::set_order(std::span<const std::int32_t> first) {
  std::vector<std::size_t> rank(slots_.size(), first.size());
  for (std::size_t place = first.size(); place-- > 0;) rank[at(first[place]).spec.index] = place;
  std::ranges::stable_sort(in_step_order_, {},
                           [&](const Tensor* tensor) { return rank[tensor->spec.index]; });
  for (int turn = 0; Tensor * tensor : in_step_order_) tensor->turn = turn++;
}

void Registry::move_weights(Tensor& tensor, std::byte* weights) {
  checked_ = checked_ && weights == tensor.spec.weights;
  tensor.spec.weights = weights;
}

void Registry::require_disjoint_weights() {
  if (!checked_) sort_and_require_disjoint(by_address_);
  checked_ = true;
}

void Registry::require_valid_gradient(const Tensor& tensor, const std::byte* gradient) const {
  const TensorSpec& spec = tensor.spec;
  require_valid_pointer(spec, gradient, "gradient");
  if (spec.caller_bytes() == 0) return;
  const auto next =
      std::ranges::upper_bound(by_address_, address(spec.device, gradient), {}, end_of);
  if (next != by_address_.end() &&
      start_of(*next) < address(spec.device, gradient, spec.caller_bytes())) {
    fail(Fault::invalid_argument, "the gradient of ", spec.name, " overlaps the weights of ",
         (*next)->name);
  }
}

}  // namespace offstep
