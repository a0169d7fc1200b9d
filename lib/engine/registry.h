#pragma once

#include <memory>
#include <vector>

#include "lib/pipeline/tensor.h"

namespace offstep {

// Owns the registered tensors, finds them by index, and checks the memory that callers point at.
class Registry {
 public:
  static constexpr int kMaxIndex = (1 << 24) - 1;

  // Throws unless all of these can join. Makes room, so that add() cannot fail.
  void admit(std::span<const TensorSpec> specs, const Options& options);
  void add(std::vector<std::unique_ptr<Tensor>> tensors) noexcept;

  Tensor& at(std::int64_t index) const;
  Tensor* find(std::int64_t index) const;
  // Norms are summed in this order, so that they do not depend on the step order.
  std::span<Tensor* const> by_index() const { return by_index_; }
  std::span<Tensor* const> in_step_order() const { return in_step_order_; }
  std::int64_t element_count() const { return element_count_; }
  std::int64_t bytes() const { return bytes_; }
  void set_order(std::span<const std::int32_t> first);

  void move_weights(Tensor& tensor, std::byte* weights);
  // This is not part of move_weights(), since two tensors overlap while they trade places.
  void require_disjoint_weights();
  // Needs require_disjoint_weights() first.
  void require_valid_gradient(const Tensor& tensor, const std::byte* gradient) const;

 private:
  std::vector<std::unique_ptr<Tensor>> slots_;
  std::vector<Tensor*> by_index_, in_step_order_;
  std::vector<const TensorSpec*> by_address_;  // without empty tensors
  std::int64_t element_count_ = 0, bytes_ = 0;
  bool checked_ = true;
};

// Throws on a null or misaligned pointer.
void require_valid_pointer(const TensorSpec& tensor, const std::byte* memory, const char* what);

}  // namespace offstep
