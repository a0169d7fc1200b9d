#include "lib/zero/replicated_settings.h"

#include <charconv>
#include <cmath>

namespace offstep::zero {
namespace {

// Calls visit(value, the parts of its name...).
template <class Visit>
void for_each_setting(const ReplicatedSettings& settings, Visit visit) {
  StepOptions& request = settings.request;
  bool skips = request.skips_nonfinite();
  visit(request.gradient_scale, "the gradient scale");
  visit(request.max_grad_norm, "the clipping limit");
  visit(skips, "skip_nonfinite");
  visit(request.measure_norm, "whether the norm is measured");
  visit(request.keep_gradients, "keep_gradients");
  request.skip_nonfinite = skips;

  for (const int index : settings.used_groups) {
    ParamGroup& group = settings.groups.at(index);
    visit(group.lr, "the lr of group ", index);
    visit(group.beta1, "betas[0] of group ", index);
    visit(group.beta2, "betas[1] of group ", index);
    visit(group.eps, "the eps of group ", index);
    visit(group.weight_decay, "the weight_decay of group ", index);
    visit(group.maximize, "maximize in group ", index);
    visit(group.l2_decay, "L2 decay in group ", index);
    visit(group.seed, "the seed of group ", index);
  }
  for (Tensor* tensor : settings.tensors) {
    const std::string& name = tensor->spec.name;
    if (settings.at_rest) visit(tensor->steps, "the step count of ", name);
    visit(tensor->sum.present, "whether there is a gradient for ", name);
    visit(tensor->sum.micro_batches, "the number of micro-batches in the gradient of ", name);
    visit(tensor->sum.scale, "the factor that has scaled the gradient of ", name);
  }
}

// With as many digits as tell it from any other.
std::string shown(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}
std::string shown(bool value) {
  return value ? "yes" : "no";
}
std::string shown(std::integral auto value) {
  return text(value);
}

}  // namespace

void ReplicatedSettings::write(ranks::Payload& payload) const {
  for_each_setting(*this,
                   [&](const auto& value, const auto&...) { ranks::append(payload, value); });
}

void ReplicatedSettings::adopt(std::string_view& payload) const {
  for_each_setting(*this, [&]<class Value>(Value& value, const auto&...) {
    value = ranks::take<Value>(payload);
  });
}

void ReplicatedSettings::require_same(int rank, std::string_view& payload, int other_rank,
                                      std::string_view& other) const {
  for_each_setting(*this, [&]<class Value>(const Value&, const auto&... name) {
    const auto first = ranks::take<Value>(payload);
    const auto second = ranks::take<Value>(other);
    // A NaN norm leaves a NaN factor on every rank.
    if (first == second || (std::isnan(first) && std::isnan(second))) return;
    fail(Fault::invalid_argument, "the ranks disagree on ", name..., ": rank ", rank, " has ",
         shown(first), ", and rank ", other_rank, " has ", shown(second));
  });
}

}  // namespace offstep::zero
