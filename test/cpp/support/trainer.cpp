#include "test/cpp/support/trainer.h"

using reference::Bytes;

Trainer::Trainer(Setup chosen, bool opens)
    : setup(std::move(chosen)), caller(setup.route.device, setup.null_stream), given(count()) {
  for (int i = 0; i < count(); ++i) weights.push_back(caller.allocate(bytes(i)));
  for (int i = 0; i < count(); ++i) {
    gradients.push_back(caller.allocate(bytes(i)));
    caller.write(weights[i], initial_weights(i));
  }
  for (int i = 0; i < count() && setup.gives_norms; ++i)
    norms.push_back(caller.allocate(sizeof(float)));
  if (opens) OK(open());
}

offstep_status Trainer::open() {
  auto config = initialised(offstep_config_init);
  config.master_weights = setup.master_weights ? 1 : 0;
  config.moments = setup.moments;
  config.transfer = setup.route.transfer;
  config.threads = setup.threads;
  config.bucket_bytes = setup.bucket_bytes;
  config.offload_gradients = setup.mode == Mode::offloaded ? 1 : 0;
  config.step_in_backward = setup.mode == Mode::in_backward ? 1 : 0;
  config.warn_context = &warnings;
  config.warn = [](const char* message, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(message);
  };
  config.ranks = setup.ranks;
  config.clipping = setup.clipping;
  config.measure_waits = setup.measure_waits ? 1 : 0;
  if (const offstep_status status = offstep_create(&config, &optimizer)) return status;
  const auto group = initialised(offstep_group_init);
  OK(offstep_set_group(optimizer, 0, &group));
  OK(offstep_set_stream(optimizer, caller.device(), caller.stream()));
  std::vector<offstep_tensor> tensors(count());
  for (int i = 0; i < count(); ++i) tensors[i] = describe(i);
  return offstep_add_tensors(optimizer, tensors.data(), tensors.size());
}

offstep_tensor Trainer::describe(int tensor) const {
  auto described = initialised(offstep_tensor_init);
  described.index = tensor;
  described.weights = weights[tensor];
  described.element_count = setup.sizes[tensor];
  described.dtype = OFFSTEP_BF16 + static_cast<int>(setup.format);
  described.device = caller.device();
  return described;
}

Bytes Trainer::initial_weights(int tensor) const {
  return reference::random(setup.sizes[tensor], setup.format, tensor);
}

Bytes Trainer::gradient(int tensor, int round) const {
  return reference::random(setup.sizes[tensor], setup.format, 10000 * (round + 1) + tensor);
}

offstep_status Trainer::give(int tensor, const Bytes& gradient) {
  if (const offstep_status status = offstep_before_gradient_write(optimizer, tensor)) return status;
  caller.write(gradients[tensor], gradient);
  if (setup.gives_norms) {
    const double norm = reference::norm(reference::decode(gradient, setup.format));
    caller.write(norms[tensor], reference::encode({norm}, reference::Format::fp32));
    return offstep_gradient_ready_with_norm(optimizer, tensor, gradients[tensor],
                                            reinterpret_cast<const float*>(norms[tensor]),
                                            caller.stream());
  }
  if (setup.mode != Mode::at_step)
    return offstep_gradient_ready(optimizer, tensor, gradients[tensor], caller.stream());
  given[tensor] = gradients[tensor];
  return OFFSTEP_OK;
}

void Trainer::backward(int round) {
  for (int i = count() - 1; i >= 0; --i) OK(give(i, gradient(i, round)));
}

void Trainer::accumulate(int round) {
  OK(offstep_set_accumulating(optimizer, 1));
  backward(round);
  OK(offstep_set_accumulating(optimizer, 0));
}

offstep_status Trainer::step() {
  options.gradients = given.data();
  options.gradient_count = given.size();
  const offstep_status status = offstep_step(optimizer, &options);
  given.assign(given.size(), nullptr);
  return status;
}

void Trainer::train(int rounds) {
  for (int round = 0; round < rounds; ++round) {
    backward(round);
    OK(step());
  }
}

Snapshot Trainer::host_state() const {
  Snapshot snapshot;
  snapshot.steps.resize(count());
  OK(offstep_get_step_counts(optimizer, snapshot.steps.data(), count()));
  for (int i = 0; i < count(); ++i) {
    offstep_state state{};
    state.size = sizeof state;
    OK(offstep_get_state(optimizer, i, &state));
    const auto copy = [&](const void* array, std::int64_t dtype) {
      const auto* first = static_cast<const std::byte*>(array);
      if (first == nullptr) return Bytes();
      const std::int64_t count = state.element_count;
      if (dtype == OFFSTEP_INT8) return Bytes(first, first + count + (count + 255) / 256);
      return Bytes(first, first + count * (dtype == OFFSTEP_FP32 ? 4 : 2));
    };
    snapshot.exp_avg.push_back(copy(state.exp_avg, state.moment_dtype));
    snapshot.exp_avg_sq.push_back(copy(state.exp_avg_sq, state.moment_dtype));
    snapshot.master.push_back(copy(state.master_remainder, OFFSTEP_BF16));
  }
  return snapshot;
}

Snapshot Trainer::snapshot() {
  Snapshot snapshot = host_state();
  for (int i = 0; i < count(); ++i) snapshot.weights.push_back(caller.read(weights[i], bytes(i)));
  return snapshot;
}

offstep_stats Trainer::stats() const {
  offstep_stats stats{};
  stats.size = sizeof stats;
  OK(offstep_get_stats(optimizer, &stats));
  return stats;
}

std::vector<double> Trainer::norm_shares() const {
  std::vector<double> shares(count());
  OK(offstep_get_norm_shares(optimizer, shares.data(), shares.size()));
  return shares;
}
