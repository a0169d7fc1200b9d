// Prints a plan as JSON, or as a table with advice.
#include <array>

#include "tools/offload-bench/plan.h"
#include "tools/offload-bench/report.h"

namespace offstep::bench {
namespace {

const char* name_of(Shortage shortage) {
  constexpr std::array kNames = {"none", "logits", "activations", "GPU", "host", "both"};
  return kNames.at(static_cast<std::size_t>(shortage));
}

Json json_of(const Row& row) {
  const Forecast& found = row.forecast;
  return {{"precision", row.precision->name},
          {"mode", row.mode.name},
          {"host_bytes", found.memory.host_bytes},
          {"peak_host_bytes", found.memory.peak_host_bytes},
          {"gpu_bytes", found.memory.gpu_bytes},
          {"activation_bytes", found.memory.activation_bytes},
          {"logit_bytes", found.memory.logit_bytes},
          {"peak_gpu_bytes", found.memory.peak_gpu_bytes},
          {"fits", row.fits},
          {"shortage", name_of(row.shortage)},
          {"step_seconds", found.step_seconds},
          {"backward_seconds", found.backward_seconds},
          {"seconds_to_hide", found.seconds_to_hide},
          {"iteration_seconds", found.iteration_ratio * found.compute_seconds},
          {"iteration_ratio", found.iteration_ratio},
          {"least_ratio", found.least_ratio},
          {"bound", found.bound}};
}

std::string time_text(double seconds) {
  return seconds == 0 ? "-" : scaled_text(seconds * 1e3, {" ms", " s"});
}

std::string ratio_text(const Row& row) {
  return text(std::fixed, std::setprecision(2), row.forecast.iteration_ratio, 'x');
}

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
  if (row.mode.gradients != GradientMode::step_in_backward) return words;
  words += ", and clipping=\"running\" or none";
  if (job.accumulation == 1) words += ".\nAccumulating gradients would take more host memory";
  return words;
}

std::string verdict_if_fitting(const Plan& plan, const Row& row) {
  const std::string start =
      text("It fits with ", row.is_default() ? "the default precision" : "moments=\"int8\"",
           ", in ", host_need(plan.job, row), ". ");
  if (!plan.machine.gpu_bytes)
    return start + "Choose a mode by your GPU's memory,\nor give that as --gpu-memory";
  const Forecast& found = row.forecast;
  return text(start, "The first mode that fits is\n", row.mode.name, ", with a peak of ",
              bytes_text(found.memory.peak_gpu_bytes), " on the GPU.\nAn iteration takes about ",
              time_text(found.iteration_ratio * found.compute_seconds), ", ", ratio_text(row),
              " its compute.\nThis assumes: ", conditions_of(plan.job, row));
}

std::string verdict_of(const Plan& plan) {
  const Job& job = plan.job;
  // The default precision comes before int8, and weights on the GPU before paged ones.
  const Row& best = *std::ranges::min_element(
      plan.rows, {}, [](const Row& row) { return std::pair(row.shortage, row.precision); });
  const Memory& memory = best.forecast.memory;
  switch (best.shortage) {
    case Shortage::none: return verdict_if_fitting(plan, best);
    case Shortage::logits:
      return text("It does not fit the GPU, because the logits take ",
                  bytes_text(memory.logit_bytes), ".\nWith a chunked loss (--chunked-loss), ",
                  best.mode.name, " fits");
    case Shortage::activations:
      return text("It does not fit the GPU, because of the activations.\nUse ",
                  job.recomputes ? "" : "checkpointing (--recompute) or ",
                  job.pages_activations || job.ranks > 1
                      ? ""
                      : "paged activations (--page-activations) or ",
                  "fewer tokens (--tokens)");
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
           "(--trainable),\nor add GPUs (--ranks)";
  }
  const bool could_park_less = least.mode.pages && job.pages_activations && !job.recomputes;
  return text("It does not fit: even with int8 moments it needs ", host_need(job, least), ".\n",
              could_park_less ? "Use checkpointing (--recompute), freeze" : "Freeze",
              " some parameters (--trainable), or add memory or machines");
}

void print_heading(const Plan& plan) {
  const auto& [job, machine, rows] = plan;
  if (!job.sizes.source.empty()) std::puts(text("Counted ", job.sizes.source).c_str());
  const std::string adapters =
      job.is_frozen() ? text(" frozen and ", count_text(job.trained_params()), " trained") : "";
  std::puts(
      text(count_text(job.params()), adapters, " parameters on ", job.ranks,
           job.ranks == 1 ? " GPU" : " GPUs of this machine", ", with ", job.accumulation,
           job.accumulation == 1 ? " micro-batch" : " micro-batches", " of ", job.tokens,
           " tokens a step\n", job.shape.is_assumed ? "Assumed shape, like Llama's: " : "Shape: ",
           job.shape.description(), ".\nHost: ",
           machine.free ? text(bytes_text(machine.free->bytes), " free in ", machine.free->holder)
                        : "unknown",
           ". GPU: ",
           machine.gpu_bytes ? text(bytes_text(*machine.gpu_bytes), ", with ",
                                    bytes_text(machine.usable_gpu_bytes()), " for tensors")
                             : "none found",
           ".\nLink: ", std::setprecision(3), machine.rates.link_bytes_per_second / 1e9, " GB/s, ",
           machine.link_source, ". In bf16, the logits take ",
           bytes_text(rows.front().forecast.memory.logit_bytes), " and the activations ",
           bytes_text(rows.front().forecast.memory.activation_bytes),
           ".\nForward and backward take ", time_text(rows.front().forecast.compute_seconds),
           " an iteration, at an assumed ", std::setprecision(6),
           machine.rates.flops_per_second / 1e12, " TFLOP/s (--tflops).\n")
          .c_str());
}

void print_table(const std::vector<Row>& rows) {
  const char* layout = "%-28s %8s %8s %8s %8s %8s %8s %9s  %-11s  %s\n";
  std::printf(layout, "", "host", "GPU", "peak", "step", "backward", "to hide", "iteration",
              "bound", "fits");
  for (const NamedPrecision& precision : kPrecisions) {
    std::puts(precision.name);
    for (const Row& row : rows) {
      if (row.precision != &precision) continue;
      const Forecast& found = row.forecast;
      const std::string fits =
          row.shortage == Shortage::none ? "yes" : text("no: ", name_of(row.shortage));
      std::printf(layout, text("  ", row.mode.name).c_str(),
                  bytes_text(found.memory.peak_host_bytes).c_str(),
                  bytes_text(found.memory.gpu_bytes).c_str(),
                  bytes_text(found.memory.peak_gpu_bytes).c_str(),
                  time_text(found.step_seconds).c_str(), time_text(found.backward_seconds).c_str(),
                  time_text(found.seconds_to_hide).c_str(), ratio_text(row).c_str(), found.bound,
                  fits.c_str());
    }
  }
}

}  // namespace

void print_plan_json(const Plan& plan) {
  const auto& [job, machine, rows] = plan;
  const auto top = std::ranges::find_if(
      rows, [](const Row& row) { return row.fits && row.is_default() && !row.mode.pages; });
  Json json = json_of(top != rows.end() ? *top : rows.front());
  json.update({{"params", job.params()},
               {"trainable", job.trained_params()},
               {"shape",
                {{"layers", job.shape.layers},
                 {"width", job.shape.width},
                 {"inner_width", job.shape.inner_width},
                 {"vocabulary", job.shape.vocabulary},
                 {"assumed", job.shape.is_assumed}}},
               {"ranks", job.ranks},
               {"accumulation", job.accumulation},
               {"tokens", job.tokens},
               {"compute_seconds", rows.front().forecast.compute_seconds},
               {"free_host_bytes", machine.free ? Json(machine.free->bytes) : Json()},
               {"total_gpu_bytes", machine.gpu_bytes ? Json(*machine.gpu_bytes) : Json()},
               {"link_bytes_per_second", machine.rates.link_bytes_per_second},
               {"link_source", machine.link_source}});
  for (const Row& row : rows) json["options"].push_back(json_of(row));
  print_json(json);
}

void print_plan(const Plan& plan) {
  print_heading(plan);
  print_table(plan.rows);
  std::puts(R"(
Memory is each rank's, for a bf16 model unless the row says otherwise. "GPU" is weights, gradients
and buffers, and "peak" also counts activations and logits. Times are estimates. "backward" is the
work on each micro-batch's gradients, and "to hide" the compute that an iteration needs for all the
work to overlap. "iteration" is an iteration's time over that of forward and backward, with
overlap_forward where gradients are offloaded, and "bound" is what the GPU mostly waits for.
)");
  std::puts((verdict_of(plan) + '.').c_str());
  if (const std::int64_t params = plan.job.params(); params < 1000)
    std::puts(text("For billions of parameters, write ", params, "B.").c_str());
}

}  // namespace offstep::bench
