#include "tools/offload-bench/advice.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "tools/offload-bench/report.h"

namespace offstep::bench {
namespace {

constexpr std::int64_t kLoadingBytes = std::int64_t{2} << 30;

std::string host_need(const Job& job, const Row& row) {
  return text(bytes_text(row.forecast.memory.peak_host_bytes * job.ranks), " of host memory",
              job.ranks > 1 ? " for all the ranks" : "");
}

// What a row that fits takes for granted.
std::string conditions_of(const Job& job, const Row& row) {
  std::string words = text(job.tokens, " tokens in a micro-batch");
  if (job.recomputes) words += ", activation checkpointing";
  if (job.chunks_loss) words += ", a chunked loss";
  if (job.pages_activations && row.mode.pages) words += ", paged activations";
  if (job.ranks > 1 && !row.mode.fsdp && row.mode.gradients != GradientMode::at_step)
    words += ".\nIn a loop of your own, leave out DDP, since offstep averages the gradients";
  if (row.mode.gradients != GradientMode::step_in_backward) return words;
  words += job.ranks > 1 ? ", and no clipping"
                         : ", and clipping=\"running\" or none.\nIn a loop of your own, replace "
                           "clip_grad_norm_ with --max-grad-norm";
  if (job.accumulation == 1) words += ".\nAccumulating gradients would take more host memory";
  return words;
}

// What changes the numbers, or the script, is taken only if nothing else fits. Of the rest, the
// fastest is taken, and of those that are about as fast the earliest.
const Row& best_of(const Plan& plan) {
  return *std::ranges::min_element(plan.rows, {}, [](const Row& row) {
    return std::tuple(row.shortage, row.mode.gradients == GradientMode::step_in_backward,
                      row.precision, row.mode.pages, row.mode.fsdp,
                      std::lround(50 * row.forecast.iteration_ratio));
  });
}

std::vector<std::string> flags_for(const Job& job, const Row& row) {
  const bool slices = job.ranks > 1 && !row.mode.fsdp;
  const bool offloads = row.mode.gradients != GradientMode::at_step;
  const bool steps_in_backward = row.mode.gradients == GradientMode::step_in_backward;
  const Options options = row.precision->applied_to({});
  std::vector<std::string> flags;
  const auto add_if = [&](bool is_wanted, const std::string& flag) {
    if (is_wanted) flags.push_back(flag);
  };
  add_if(row.mode.pages, job.pages_activations ? "--page-activations" : "--page");
  add_if(slices, "--shard");
  add_if(row.mode.gradients == GradientMode::offloaded && !row.mode.pages, "--offload-gradients");
  add_if(steps_in_backward, "--step-in-backward");
  add_if(steps_in_backward && job.ranks == 1, "--clipping=running");
  add_if(offloads && !slices && !row.mode.pages, "--overlap-forward");
  add_if(options.moments == Format::int8, "--moments=int8");
  add_if(offloads && job.gpu_gradient_bytes > 0,
         text("--gpu-gradient-bytes=", job.gpu_gradient_bytes));
  add_if(job.bucket_bytes != Options().bucket_bytes, text("--bucket-bytes=", job.bucket_bytes));
  return flags;
}

bool fits_without_offstep(const Plan& plan) {
  const std::int64_t moments = 2 * size_of(Format::bf16) * plan.job.trained_params();
  return plan.machine.gpu_bytes && plan.rows.front().forecast.memory.peak_gpu_bytes + moments <=
                                       plan.machine.usable_gpu_bytes();
}

std::string verdict_if_fitting(const Plan& plan, const Row& row) {
  const Forecast& found = row.forecast;
  std::string words =
      text("It fits with ", row.is_default() ? "the default precision" : "moments=\"int8\"",
           ", in ", host_need(plan.job, row), ". The mode to use is\n", row.mode.name,
           ", with a peak of ", bytes_text(found.memory.peak_gpu_bytes), " on the GPU.\n");
  if (const auto& free = plan.machine.free;
      free && found.memory.peak_host_bytes * plan.job.ranks > free->bytes - kLoadingBytes)
    words += "That leaves little host memory for Python and your data, so it may not be enough.\n";
  if (fits_without_offstep(plan))
    words += "PyTorch's own AdamW would also fit on this GPU in bf16, and would be faster.\n";
  if (!plan.machine.gpu_bytes)
    words += "That is for a GPU with room for it. Give yours as --gpu-memory.\n";
  words +=
      text("An iteration takes about ", time_text(found.iteration_ratio * found.compute_seconds),
           ", ", ratio_text(row), " its compute.\nThis assumes: ", conditions_of(plan.job, row),
           ".\nLoad the model in bf16", row.mode.pages ? " on the CPU" : "",
           row.mode.fsdp ? ", shard it with FSDP2" : "", ", and run:\n  python -m offstep");
  for (const std::string& flag : flags_for(plan.job, row)) words += " " + flag;
  return words + " COMMAND...";
}

}  // namespace

std::string time_text(double seconds) {
  return seconds == 0 ? "-" : scaled_text(seconds * 1e3, {" ms", " s"});
}

std::string ratio_text(const Row& row) {
  return text(std::fixed, std::setprecision(2), row.forecast.iteration_ratio, 'x');
}

std::optional<std::vector<std::string>> flags_of(const Plan& plan) {
  const Row& best = best_of(plan);
  if (best.shortage != Shortage::none) return std::nullopt;
  return flags_for(plan.job, best);
}

std::string verdict_of(const Plan& plan) {
  const Job& job = plan.job;
  const Row& best = best_of(plan);
  const Memory& memory = best.forecast.memory;
  switch (best.shortage) {
    case Shortage::none: return verdict_if_fitting(plan, best);
    case Shortage::logits:
      return text("It does not fit the GPU, because the logits take ",
                  bytes_text(memory.logit_bytes), ".\nWith a chunked loss (--chunked-loss), ",
                  best.mode.name, " fits.");
    case Shortage::activations:
      return text("It does not fit the GPU, because of the activations.\nUse ",
                  job.recomputes ? "" : "checkpointing (--recompute) or ",
                  job.pages_activations || job.ranks > 1
                      ? ""
                      : "paged activations (--page-activations) or ",
                  "fewer tokens (--tokens).");
    case Shortage::gpu:
    case Shortage::host:
    case Shortage::both: break;
  }
  // Of the rows that fit the GPU, if there are any, the one that needs the least host memory.
  const Row least = std::ranges::min(plan.rows, {}, [](const Row& row) {
    return std::pair(row.shortage != Shortage::host, row.forecast.memory.peak_host_bytes);
  });
  if (least.shortage == Shortage::gpu) {
    return "It does not fit the GPU. Lower --gpu-gradient-bytes, freeze some parameters "
           "(--trainable),\nor add GPUs (--ranks).";
  }
  if (job.is_frozen() && !job.pages_activations) {
    return text("It does not fit: with the frozen weights it needs ", host_need(job, least),
                ".\nAdd memory, or choose a smaller model.");
  }
  const bool could_park_less = least.mode.pages && job.pages_activations && !job.recomputes;
  return text("It does not fit: even with int8 moments it needs ", host_need(job, least), ".\n",
              could_park_less ? "Use checkpointing (--recompute), freeze" : "Freeze",
              " some parameters (--trainable), or add memory or machines.");
}

}  // namespace offstep::bench
