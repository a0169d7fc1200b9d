// AdamW over registered tensors. offstep.h documents each call. One thread at a time.
#pragma once

#include "lib/engine/pipeline.h"
#include "lib/engine/registry.h"

namespace offstep {

class Engine {
 public:
  static constexpr int kMaxSkipsInARow = 50;

  Engine(Options options, device::Opener open_device);

  void set_group(int index, const Group& group);
  void add_tensors(std::span<const TensorSpec> specs);
  void set_weights(int index, std::byte* weights);
  void set_stream(int device, void* stream);
  void set_order(std::span<const std::int32_t> first) { tensors_.set_order(first); }

  double gradient_norm(Gradients gradients);
  void step(const StepRequest& request);
  void before_use(int index) { progress().wait_finished(tensors_.at(index)); }
  void wait() { progress().wait_all(); }

  // Gradients that are handed over during backward.
  void gradient_ready(int index, const std::byte* gradient, void* stream);
  void before_gradient_write(int index) { progress().wait_read(tensors_.at(index)); }
  void scale_sum(int index, double scale);
  void reset_sum(int index, bool present);
  double sum_norm(int index);
  void read_sum(int index, float* values);

  // These wait for the step in flight, and work after a device error that left the state whole.
  const Tensor& state(int index);
  void read_step_counts(std::span<std::int64_t> counts);
  void set_step_count(int index, std::int64_t steps);
  StateLease lease_state() const { return pipeline_.lease_state(); }

  Stats stats();

  // For measuring the memory roof with the step's own threads.
  host::Pool& pool() { return pipeline_.pool(); }
  const simd::Target& target() const { return pipeline_.target(); }

 private:
  Progress& progress() { return pipeline_.progress(); }
  void settle_state();
  void require_gradient(const Tensor& tensor, const std::byte* gradient);
  Tensor& summed(int index);
  void select(Gradients gradients);
  double measure();
  double squares_of(const Tensor& tensor) const;
  void order_update(Tensor& tensor, const std::byte* gradient, double scale);
  void step_selected(const StepRequest& request);
  void finish_step_in_backward(const StepRequest& request);
  void report_skip();

  Options options_;
  std::map<int, Group> groups_;
  Registry tensors_;
  std::vector<Tensor*> selected_;  // those with a gradient, in step order
  Gradients gradients_;            // for the call in progress
  bool stepping_in_backward_ = false;
  std::optional<double> grad_norm_;
  std::int64_t skipped_steps_ = 0;
  std::int64_t skips_in_a_row_ = 0;
  const Tensor* culprit_ = nullptr;  // of the last skip, if known
  Pipeline pipeline_;                // last, so that it stops before the tensors go
};

}  // namespace offstep
