#pragma once

#include "lib/engine/engine.h"
#include "lib/zero/reducer.h"
#include "lib/zero/replicated_settings.h"

namespace offstep::zero {

// The engine on one of several ranks. Tensors given whole are sliced (ZeRO-1, or ZeRO-2 with
// offloaded gradients), and shards are stepped as they are (ZeRO-3).
class RankEngine final : public Engine {
 public:
  // Fails on every rank if it fails on one.
  static std::unique_ptr<RankEngine> open(Options options, device::Opener open_device,
                                          ranks::RankGroup rank_group);
  ~RankEngine() override;

  void add_tensors(std::span<const TensorSpec> given) override;
  int join(bool divide_by_active_ranks) override;
  void gradient_ready(int index, const Arrival& arrival) override;
  void before_gradient_write(int index) override;
  void end_backward() override;
  Stats stats() override;

 private:
  RankEngine(Options options, device::Opener open_device, ranks::RankGroup&& rank_group);

  void prepare(ranks::Call call, StepOptions& request) override;
  void launch(std::span<Tensor* const> tensors, bool measured) override;
  bool lands_gradient_of(const Tensor& tensor) const override {
    return tensor.spec.sliced && tensor.given.present && reduces_;
  }
  void total_squares() override;

  void require_sliceable(const TensorSpec& spec) const;
  std::map<int, std::vector<int>> find_holders(std::span<const TensorSpec> specs);
  ReplicatedSettings settings_for(ranks::Call call, StepOptions& request);
  template <class Check>
  void sync_call(ranks::Call call, StepOptions& request, Check check);
  void merge_payloads(StepOptions& request);
  void merge_given(int rank, std::string_view payload, std::string_view leaders);
  double divisor_of(const Tensor& tensor) const;
  void begin_backward();
  void* caller_stream() { return pipeline_.caller_stream(rank_group_.comm().device()); }

  Exchange exchange_;
  Reducer reducer_;
  std::vector<Tensor*> sliced_;  // by index
  std::vector<int> used_groups_;
  // For each shard: by rank, the first rank that holds the same elements.
  std::map<int, std::vector<int>> holders_;

  // Settled by the last sync_call().
  bool reduces_ = true;
  int divisor_ = 1;

  std::vector<HostSum> sums_before_;  // of the sliced tensors, before the open backward
  std::vector<Tensor*> selected_slices_, selected_shards_;
  std::vector<double> squares_;
};

}  // namespace offstep::zero
