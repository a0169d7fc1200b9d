// hooks.h, on top of the public C API alone.
#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <vector>

#include "lib/base/c_boundary.h"
#include "lib/hooks/environment.h"

using offstep::Fault;
using offstep::guarded;
using offstep::required;

namespace {

void must(offstep_status status) {
  if (status == OFFSTEP_OK) return;
  fail(static_cast<Fault>(status), offstep_last_error() + std::strlen("offstep: "));
}

std::uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

}  // namespace

// Drives one optimizer for a trainer that names its tensors by their weights' addresses.
struct offstep_hooks {
 public:
  explicit offstep_hooks(const offstep_hooks_config& given) : config_(given) {
    offstep_config engine;
    offstep_config_init(&engine, sizeof engine);
    if (given.engine != nullptr) engine = offstep::whole_config(given.engine, "engine");
    engine.offload_gradients = 1;
    // The learning rate comes only with the step, so hooks cannot step in backward.
    engine.step_in_backward = 0;
    engine.clipping = OFFSTEP_CLIPPING_EXACT;
    offstep::hooks::apply_environment(config_, engine);
    if (given.dtype < OFFSTEP_BF16 || given.dtype > OFFSTEP_FP32) {
      fail(Fault::invalid_argument, "dtype must be OFFSTEP_BF16, OFFSTEP_FP16 or OFFSTEP_FP32");
    }
    offstep_optimizer* made = nullptr;
    must(offstep_create(&engine, &made));
    optimizer_.reset(made);
    set_group(0, 0, 0);  // which checks the betas and eps
  }

  void add(const char* name, void* weights, std::int64_t count, double weight_decay) {
    const std::string label = name != nullptr ? name : offstep::text("tensor ", tensors_.size());
    if (weights == nullptr || count < 1) fail(Fault::invalid_argument, label, " is null or empty");
    const std::uintptr_t end = end_of(weights, count);
    const auto next = by_end_.upper_bound(address_of(weights));
    if (next != by_end_.end() && address_of(tensors_[next->second].weights) < end) {
      fail(Fault::invalid_argument, label, " overlaps ", tensors_[next->second].name);
    }
    const auto group = static_cast<int>(std::ranges::find(decays_, weight_decay) - decays_.begin());
    if (group == std::ssize(decays_)) {
      set_group(group, 0, weight_decay);
      decays_.push_back(weight_decay);
    }
    tensors_.push_back({label, weights, count, group});
    by_end_[end] = static_cast<int>(tensors_.size()) - 1;
  }

  // Passes on the stream, and the tensors that were registered since the last call.
  offstep_optimizer* ready(void* stream) {
    must(offstep_set_stream(optimizer_.get(), config_.device, stream));
    std::vector<offstep_tensor> described(tensors_.size() - added_);
    int index = static_cast<int>(added_);
    for (offstep_tensor& each : described) {
      const Tensor& tensor = tensors_[index];
      offstep_tensor_init(&each, sizeof each);
      each.index = index++;
      each.name = tensor.name.c_str();
      each.weights = tensor.weights;
      each.element_count = tensor.count;
      each.group = tensor.group;
      each.dtype = config_.dtype;
      each.device = config_.device;
    }
    if (!described.empty())
      must(offstep_add_tensors(optimizer_.get(), described.data(), described.size()));
    added_ = tensors_.size();
    return optimizer_.get();
  }

  void gradient_ready(const void* weights, std::int64_t count, const void* gradient, void* stream) {
    offstep_optimizer* optimizer = ready(stream);
    find_run(weights, count);
    if (gradient == nullptr) fail(Fault::invalid_argument, "gradient is null");
    if (std::ranges::any_of(run_, [&](int index) { return tensors_[index].in_micro_batch; })) {
      end_micro_batch();
    }
    for (const int index : run_) {
      Tensor& tensor = tensors_[index];
      const std::byte* own = static_cast<const std::byte*>(gradient) +
                             (address_of(tensor.weights) - address_of(weights));
      // Once this tensor has a newer gradient, nothing else would wait for the older.
      if (tensor.gradient != nullptr) must(offstep_before_gradient_write(optimizer, index));
      must(offstep_gradient_ready(optimizer, index, own, stream));
      tensor.gradient = own;
      tensor.in_micro_batch = has_had_gradients_ = true;
      ++arrivals_;
    }
    if (arrivals_ == tensors_.size()) end_micro_batch();
  }

  void before_gradient_write(const void* gradient, std::int64_t count, void* stream) {
    offstep_optimizer* optimizer = ready(stream);
    const std::uintptr_t end = end_of(gradient, count);
    for (int index = 0; index < std::ssize(tensors_); ++index) {
      Tensor& tensor = tensors_[index];
      const bool overlaps = tensor.gradient != nullptr && address_of(tensor.gradient) < end &&
                            address_of(gradient) < end_of(tensor.gradient, tensor.count);
      if (!overlaps) continue;
      // It is waiting for a gradient that this micro-batch did not make.
      if (offstep_before_gradient_write(optimizer, index) == OFFSTEP_INVALID_STATE)
        end_micro_batch();
      must(offstep_before_gradient_write(optimizer, index));
      tensor.gradient = nullptr;
    }
  }

  double norm(void* stream) {
    offstep_optimizer* optimizer = ready(stream);
    end_micro_batch();
    double norm = 0;
    must(offstep_gradient_norm(optimizer, nullptr, 0, &norm));
    return norm;
  }

  void step(double lr, double gradient_scale, void* stream) {
    offstep_optimizer* optimizer = ready(stream);
    if (gradient_scale == 0)
      fail(Fault::invalid_argument, "gradient_scale is 0. Is it 1 / n, in integers?");
    if (!has_had_gradients_) {
      fail(Fault::invalid_state,
           "there is nothing to step. Call offstep_hooks_gradient_ready first");
    }
    end_micro_batch();
    for (int group = 0; group < std::ssize(decays_); ++group) set_group(group, lr, decays_[group]);
    offstep_step_options options;
    offstep_step_options_init(&options, sizeof options);
    options.gradient_scale = gradient_scale;
    options.max_grad_norm = config_.max_grad_norm;
    options.overlap = config_.overlap != 0 ? 1 : 0;
    must(offstep_step(optimizer, &options));
  }

  void before_use(const void* weights, std::int64_t count, void* stream) {
    offstep_optimizer* optimizer = ready(stream);
    const std::uintptr_t end = end_of(weights, count);
    for (auto next = by_end_.upper_bound(address_of(weights));
         next != by_end_.end() && address_of(tensors_[next->second].weights) < end; ++next) {
      must(offstep_before_use(optimizer, next->second));
    }
  }

 private:
  // A registered tensor, and the last gradient that was handed over for it.
  struct Tensor {
    std::string name;
    void* weights;
    std::int64_t count;
    int group;
    const void* gradient = nullptr;  // the last, until it is known to have been read
    bool in_micro_batch = false;
  };

  std::uintptr_t end_of(const void* memory, std::int64_t count) const {
    if (count < 0 || count > std::int64_t{1} << 50) {
      fail(Fault::invalid_argument, "a count of ", count, " elements is out of range");
    }
    return address_of(memory) + count * (config_.dtype == OFFSTEP_FP32 ? 4 : 2);
  }

  void set_group(int index, double lr, double weight_decay) {
    const offstep_group group{sizeof group,  lr,          config_.beta1,
                              config_.beta2, config_.eps, weight_decay,
                              config_.seed,  0,           0};
    must(offstep_set_group(optimizer_.get(), index, &group));
  }

  // The tensors that make up exactly this memory, the last first, as backward would make them.
  void find_run(const void* weights, std::int64_t count) {
    run_.clear();
    std::uintptr_t end = end_of(weights, count);
    while (end > address_of(weights) && by_end_.contains(end)) {
      run_.push_back(by_end_.at(end));
      end = address_of(tensors_[run_.back()].weights);
    }
    if (end == address_of(weights) && !run_.empty()) return;
    fail(Fault::invalid_argument, "the ", count, " weights at ", weights,
         " are not a run of whole registered tensors. The count is in elements, and the weights "
         "come before the gradient");
  }

  void end_micro_batch() {
    arrivals_ = 0;
    for (Tensor& tensor : tensors_) tensor.in_micro_batch = false;
    must(offstep_end_backward(optimizer_.get()));
  }

  offstep_hooks_config config_;
  std::unique_ptr<offstep_optimizer, decltype(&offstep_destroy)> optimizer_{nullptr,
                                                                            offstep_destroy};
  std::vector<double> decays_;  // by group
  std::vector<Tensor> tensors_;
  std::map<std::uintptr_t, int> by_end_;
  std::vector<int> run_;
  std::size_t added_ = 0, arrivals_ = 0;
  bool has_had_gradients_ = false;
};

void offstep_hooks_config_init(offstep_hooks_config* config, size_t size) {
  offstep_group usual;
  offstep_group_init(&usual, sizeof usual);
  offstep::initialise(config, size,
                      {0, OFFSTEP_BF16, OFFSTEP_HOST, usual.beta1, usual.beta2, usual.eps,
                       std::numeric_limits<double>::infinity(), usual.seed, 0, nullptr});
}

offstep_status offstep_hooks_create(const offstep_hooks_config* config, offstep_hooks** created) {
  return guarded([&] {
    required(created, "created") = nullptr;
    *created = new offstep_hooks(offstep::sized(config, "config"));
  });
}

void offstep_hooks_destroy(offstep_hooks* hooks) {
  delete hooks;
}

const char* offstep_hooks_last_error() {
  return offstep::last_error.data();
}

offstep_status offstep_hooks_register(offstep_hooks* hooks, const char* name, void* weights,
                                      int64_t count, double weight_decay) {
  return guarded([&] { required(hooks, "hooks").add(name, weights, count, weight_decay); });
}

offstep_status offstep_hooks_gradient_ready(offstep_hooks* hooks, const void* weights,
                                            int64_t count, const void* gradient, void* stream) {
  return guarded(
      [&] { required(hooks, "hooks").gradient_ready(weights, count, gradient, stream); });
}

offstep_status offstep_hooks_before_gradient_write(offstep_hooks* hooks, const void* gradient,
                                                   int64_t count, void* stream) {
  return guarded([&] { required(hooks, "hooks").before_gradient_write(gradient, count, stream); });
}

offstep_status offstep_hooks_norm(offstep_hooks* hooks, double* norm, void* stream) {
  return guarded([&] { required(norm, "norm") = required(hooks, "hooks").norm(stream); });
}

offstep_status offstep_hooks_step(offstep_hooks* hooks, double lr, double gradient_scale,
                                  void* stream) {
  return guarded([&] { required(hooks, "hooks").step(lr, gradient_scale, stream); });
}

offstep_status offstep_hooks_before_use(offstep_hooks* hooks, const void* weights, int64_t count,
                                        void* stream) {
  return guarded([&] { required(hooks, "hooks").before_use(weights, count, stream); });
}

offstep_status offstep_hooks_optimizer(offstep_hooks* hooks, offstep_optimizer** optimizer,
                                       void* stream) {
  return guarded(
      [&] { required(optimizer, "optimizer") = required(hooks, "hooks").ready(stream); });
}
