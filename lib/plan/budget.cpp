#include "lib/plan/budget.h"

#include <array>
#include <vector>

#include "lib/base/error.h"
#include "lib/plan/layout.h"

namespace offstep {
namespace {

// Tensors and options whose need for host memory is being weighed.
struct Plan {
  std::vector<TensorSpec> tensors;
  Options options;
  std::int64_t bytes() const { return host_bytes_for(tensors, options); }
};

// One change that saves memory, and the words that recommend it.
struct Saving {
  const char* advice;
  void (*apply)(Plan&);
};

// The least intrusive first.
constexpr std::array kSavings = {
    Saving{"transfer=\"auto\"", [](Plan& plan) { plan.options.transfer = Transfer::automatic; }},
    Saving{"master_weights=False", [](Plan& plan) { plan.options.master_weights = false; }},
    Saving{"the default moments",
           [](Plan& plan) {
             if (plan.options.moments == Format::fp32) plan.options.moments.reset();
           }},
    Saving{"the model loaded in bf16",
           [](Plan& plan) {
             for (TensorSpec& tensor : plan.tensors) tensor.format = Format::bf16;
           }},
    Saving{"moments=\"int8\"", [](Plan& plan) { plan.options.moments = Format::int8; }},
    Saving{"amsgrad=False",
           [](Plan& plan) {
             for (TensorSpec& tensor : plan.tensors) tensor.amsgrad = false;
           }},
    Saving{"ema_decay=None", [](Plan& plan) { plan.options.ema_decay = 0; }},
};

// Applies the savings in `chosen`, a bit for each.
Plan with_savings(Plan plan, unsigned chosen) {
  for (std::size_t i = 0; i < kSavings.size(); ++i) {
    if ((chosen >> i & 1U) != 0) kSavings[i].apply(plan);
  }
  return plan;
}

std::string advice_for(const Plan& asked, std::int64_t free_bytes) {
  // Take every saving, then give back each that is not needed, the most intrusive first.
  unsigned chosen = (1U << kSavings.size()) - 1;
  const std::int64_t enough = std::max(free_bytes, with_savings(asked, chosen).bytes());
  for (std::size_t i = kSavings.size(); i-- > 0;) {
    const unsigned fewer = chosen & ~(1U << i);
    if (with_savings(asked, fewer).bytes() <= enough) chosen = fewer;
  }

  std::string advice;
  for (std::size_t i = 0; i < kSavings.size(); ++i) {
    if ((chosen >> i & 1U) != 0)
      advice += text(advice.empty() ? "With " : " and ", kSavings[i].advice);
  }
  const Plan best = with_savings(asked, chosen);
  if (!advice.empty()) advice += text(" they need ", bytes_text(best.bytes()), ". ");
  if (best.bytes() <= free_bytes) return advice + "That would fit.";
  return advice + "No option fits: freeze some parameters, or add memory.";
}

}  // namespace

void require_room(std::span<const TensorSpec> tensors, const Options& options,
                  const FreeMemory& free, int ranks_on_machine) {
  const std::int64_t bytes = host_bytes_for(tensors, options);
  const std::int64_t share = free.bytes / ranks_on_machine;
  if (bytes <= share) return;
  std::int64_t element_count = 0;
  for (const TensorSpec& tensor : tensors) element_count += tensor.element_count;
  const bool shared = ranks_on_machine > 1;
  fail(Fault::out_of_memory, count_text(element_count), " parameters need ", bytes_text(bytes),
       " of host memory", shared ? text(" on each of ", ranks_on_machine, " ranks") : "", ", but ",
       free.holder, " has ", bytes_text(free.bytes), shared ? " free for them all. " : " free. ",
       advice_for({{tensors.begin(), tensors.end()}, options}, share));
}

}  // namespace offstep
