#pragma once

#include <set>

#include "lib/checkpoint/checkpoint.h"
#include "lib/engine/registry.h"
#include "lib/pipeline/pipeline.h"
#include "lib/ranks/rank_group.h"

namespace offstep {

// A gradient that is handed over during backward.
struct Arrival {
  const std::byte* gradient;
  void* stream;
  const float* norm = nullptr;  // on the gradient's device, if the caller has it
};

// Runs AdamW over the registered tensors, by planning passes for the pipeline. offstep.h documents
// each call, and one thread at a time may make them. RankEngine overrides what differs among ranks.
class Engine {
 public:
  static constexpr int kMaxSkipsInARow = 50;

  Engine(Options options, device::Opener open_device, ranks::RankGroup&& rank_group = {});
  virtual ~Engine();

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
  virtual void gradient_ready(int index, const Arrival& arrival);
  virtual void before_gradient_write(int index) { progress().wait_read(tensors_.at(index)); }
  virtual void end_backward() {}
  void scale_sum(int index, double scale);
  void reset_sum(int index, bool to_zeros);
  double sum_norm(int index);
  void read_sum(int index, float* values);
  void set_accumulating(bool accumulating) { accumulating_ = accumulating; }

  // Running clipping.
  void set_running_limit(double limit);
  void read_norm_shares(std::span<double> shares) const;
  void set_norm_shares(std::span<const double> shares);

  // External tensors.
  void set_external(int group, bool is_external);
  bool is_external(int group) const { return external_groups_.contains(group); }
  void set_norm(int index, double norm);
  std::optional<DueUpdate> take_update(int index);
  std::int64_t pinned_run(int index, const std::byte* at);

  // These wait for the step in flight. They still work after a device error that left state whole.
  const Tensor& state(int index);
  void read_step_counts(std::span<std::int64_t> counts);
  void set_step_count(int index, std::int64_t steps);
  StateLease lease_state() const { return pipeline_.lease_state(); }

  void save(const std::string& folder, const std::string& notes, bool allows_pending_sums,
            std::span<const checkpoint::HeldTensor> arrays = {});
  void load(const std::string& folder, bool allows_new_tensors,
            std::span<const checkpoint::HeldTensor> arrays = {});

  virtual Stats stats();

  // For measuring the memory roof with the step's own threads.
  host::Pool& pool() { return pipeline_.pool(); }
  const simd::Target& target() const { return pipeline_.target(); }

 protected:
  // Checks the request, and selects the tensors that have a gradient.
  virtual void prepare(ranks::Call call, StepOptions& request);
  // Starts the passes of these, which are selected. `measured` says that a norm pass came first.
  virtual void launch(std::span<Tensor* const> tensors, bool /*measured*/) {
    pipeline_.launch(tensors);
  }
  // Whether an external tensor's gradient, though an argument of the step, must reach its array.
  virtual bool lands_gradient_of(const Tensor& /*tensor*/) const { return false; }
  // Sets every tensor's `squares` from the blocks that were last measured.
  virtual void total_squares();

  Progress& progress() { return pipeline_.progress(); }
  void admit(std::span<const TensorSpec> specs);
  void select_tensors();
  double measure();
  void run_step(const StepOptions& request, double start_seconds);
  Tensor& tensor_in_backward(int index);
  void require_handed_over(const Tensor& tensor, const Arrival& arrival);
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
    // In gradient_ready(), with the tensor at rest: starts the gradient's pass.
    void (Engine::*take)(Tensor& tensor, const Arrival& arrival);
    // In step(), once the tensors are selected: starts whatever is left of the step.
    void (Engine::*step)(const StepOptions& request);
  };
  static GradientStrategy strategy_for(GradientMode mode);
  void sum_on_arrival(Tensor& tensor, const Arrival& arrival);
  void step_on_arrival(Tensor& tensor, const Arrival& arrival);
  void step_selected(const StepOptions& request);
  void finish_step_in_backward(const StepOptions& request);

  void warn_of_int8(std::span<const TensorSpec> specs);
  void settle_state();
  void require_streams();
  PagingWaits paging_waits() const;
  void require_gradient(const Tensor& tensor, const std::byte* gradient);
  Tensor& tensor_with_whole_sum(int index);
  // Makes the pass that has been planned end in an update.
  void add_update(Tensor& tensor, double scale);
  void make_due(Tensor& tensor, double scale);
  template <class Wanted>
  void launch_measuring(Wanted is_wanted);
  void update_or_skip(const StepOptions& request);
  void count_skip(bool is_partial);
  void report_skip();

  // The parts of step_in_backward.
  [[noreturn]] static void refuse_in_backward(const std::string& what, const char* remedy = "");
  void keep_sums_for(const Tensor& tensor, const char* remedy);
  static void plan_passage(Tensor& tensor, const std::byte* gradient, HostSum::Place place);
  void measure_here(Tensor& tensor);
  void launch_in_backward(Tensor& tensor, void* stream);
  bool is_first_step();
  void hold(Tensor& tensor, const Arrival& arrival);
  void open_step(bool is_held);
  bool has_updates_to_start() const;
  const char* looks_ahead(const StepOptions& request) const;
  void step_the_rest(const StepOptions& request);
  void step_from_whole_sums(StepOptions request);
  void discard_stashes();
  void abandon_stashes() noexcept;
  void learn_norm_shares();
  void require_running_clipping(const char* call) const;

  // A step that a backward has begun.
  struct OpenStep {
    bool is_held;  // its gradients wait for step(), to be clipped exactly
    double limit;  // of running clipping
  };

  const GradientStrategy strategy_ = strategy_for(options_.gradients);
  std::optional<OpenStep> open_step_;
  std::set<int> external_groups_;
  std::vector<Tensor*> launched_;  // those of the selected that have a pass
  bool accumulating_ = false;
  double running_limit_ = std::numeric_limits<double>::infinity();
  std::vector<NormPart> norm_parts_;
  bool warned_of_amsgrad_ = false, warned_of_fp16_ = false;
  std::optional<double> grad_norm_;
  std::int64_t skipped_steps_ = 0;
  std::int64_t skips_in_a_row_ = 0;
  const Tensor* culprit_ = nullptr;  // of the last skip, if known
  bool last_skip_was_partial_ = false;
};

}  // namespace offstep
