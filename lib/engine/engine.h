#pragma once

#include "lib/engine/registry.h"
#include "lib/pipeline/pipeline.h"
#include "lib/ranks/rank_group.h"

namespace offstep {

// Runs AdamW over the registered tensors, by planning passes for the pipeline. offstep.h documents
// each call, and one thread at a time may make them. RankEngine overrides what differs among ranks.
class Engine {
 public:
  static constexpr int kMaxSkipsInARow = 50;

  Engine(Options options, device::Opener open_device, ranks::RankGroup&& rank_group = {});
  virtual ~Engine() = default;

  void set_group(int index, const ParamGroup& group);
  const ParamGroup& group(int index) const;
  virtual void add_tensors(std::span<const TensorSpec> specs);
  void set_weights(int index, std::byte* weights);
  void set_stream(int device, void* stream);
  void set_order(std::span<const std::int32_t> first) { tensors_.set_order(first); }

  double gradient_norm(Gradients gradients);
  void step(StepOptions request);
  void before_use(int index) { progress().wait_finished(tensors_.at(index)); }
  void wait() { progress().wait_all(); }
  virtual int join(bool /*divide_by_active_ranks*/) { return OFFSTEP_ALL_JOINED; }

  void agree(const std::string& lines);

  // Gradients that are handed over during backward.
  virtual void gradient_ready(int index, const std::byte* gradient, void* stream);
  virtual void before_gradient_write(int index) { progress().wait_read(tensors_.at(index)); }
  virtual void end_backward() {}
  void scale_sum(int index, double scale);
  void reset_sum(int index, bool to_zeros);
  double sum_norm(int index);
  void read_sum(int index, float* values);

  // These wait for the step in flight. They still work after a device error that left state whole.
  const Tensor& state(int index);
  void read_step_counts(std::span<std::int64_t> counts);
  void set_step_count(int index, std::int64_t steps);
  StateLease lease_state() const { return pipeline_.lease_state(); }

  void save(const std::string& folder, const std::string& notes, bool allows_pending_sums);
  void load(const std::string& folder, bool allows_new_tensors);

  virtual Stats stats();

  // For measuring the memory roof with the step's own threads.
  host::Pool& pool() { return pipeline_.pool(); }
  const simd::Target& target() const { return pipeline_.target(); }

 protected:
  // Checks the request, and selects the tensors that have a gradient.
  virtual void prepare(ranks::Call call, StepOptions& request);
  // Starts the selected tensors' passes. `measured` says that a norm pass came first.
  virtual void launch_selected(bool /*measured*/) { pipeline_.launch(selected_); }
  // Sets every tensor's `squares` from the blocks that were last measured.
  virtual void total_squares();

  Progress& progress() { return pipeline_.progress(); }
  void admit(std::span<const TensorSpec> specs);
  void select_tensors();
  double measure();
  void run_step(const StepOptions& request, double start_seconds);
  Tensor& tensor_in_backward(int index);
  void require_handed_over(const Tensor& tensor, const std::byte* gradient, void* stream);
  // Plans a pass that adds the gradient, divided by `divisor`, to the tensor's sum.
  void plan_sum(Tensor& tensor, const std::byte* gradient, double divisor);

  Options options_;
  std::map<int, ParamGroup> groups_;
  Registry tensors_;
  std::vector<Tensor*> selected_;  // those with a gradient, in step order
  Pipeline pipeline_;              // after the tensors, so that it stops before they go
  ranks::RankGroup rank_group_;

 private:
  // What the gradient mode does in the two calls where modes differ. It is chosen once.
  struct GradientStrategy {
    // In gradient_ready(), with the tensor at rest: plans the pass that is then launched.
    void (Engine::*plan_arrival)(Tensor& tensor, const std::byte* gradient);
    // In step(), once the tensors are selected: starts whatever is left of the step.
    void (Engine::*step)(const StepOptions& request);
  };
  static GradientStrategy strategy_for(GradientMode mode);
  void plan_sum_on_arrival(Tensor& tensor, const std::byte* gradient) {
    plan_sum(tensor, gradient, 1);
  }
  void plan_step_on_arrival(Tensor& tensor, const std::byte* gradient);
  void step_selected(const StepOptions& request);
  void finish_step_in_backward(const StepOptions& request);

  void warn_of_int8(std::span<const TensorSpec> specs);
  void settle_state();
  void require_gradient(const Tensor& tensor, const std::byte* gradient);
  Tensor& tensor_with_whole_sum(int index);
  void plan_update(Tensor& tensor, const std::byte* gradient, double scale);
  void update_or_skip(const StepOptions& request);
  void report_skip();

  const GradientStrategy strategy_ = strategy_for(options_.gradients);
  bool stepping_in_backward_ = false;
  bool warned_of_amsgrad_ = false, warned_of_fp16_ = false;
  std::optional<double> grad_norm_;
  std::int64_t skipped_steps_ = 0;
  std::int64_t skips_in_a_row_ = 0;
  const Tensor* culprit_ = nullptr;  // of the last skip, if known
};

}  // namespace offstep
