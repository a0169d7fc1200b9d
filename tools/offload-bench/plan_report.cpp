// Prints a plan as JSON, or as a table.
#include <algorithm>
#include <array>
#include <cmath>

#include "tools/offload-bench/advice.h"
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

// One of the rates that the times rest on.
struct NamedRate {
  const char *key, *title, *flag;
  double value, scale;
  const char *unit, *source;
};

std::vector<NamedRate> rates_of(const Plan& plan) {
  const Rates& rates = plan.machine.rates;
  const auto& sources = plan.machine.sources;
  const auto bandwidth = [](const char* key, const char* title, const char* flag, double value,
                            const char* source) {
    return NamedRate{key, title, flag, value, 1e9, " GB/s", source};
  };
  std::vector<NamedRate> named = {
      {"flops_per_second", "GPU compute", " (--tflops)", rates.flops_per_second, 1e12, " TFLOP/s",
       sources.flops},
      bandwidth("gpu_bytes_per_second", "GPU memory", " (--gpu-bandwidth)",
                rates.gpu_bytes_per_second, sources.gpu),
      bandwidth("link_bytes_per_second", "Link", " (--link)", rates.link_bytes_per_second,
                sources.link),
      bandwidth("host_bytes_per_second", "Host memory", " (--host-bandwidth)",
                rates.memory_bytes_per_second, sources.host),
      {"params_per_second", "Cores", "", rates.params_per_second, 1e9, "B parameters a second",
       sources.cores}};
  if (plan.job.ranks > 1) {
    named.push_back(bandwidth("peer_bytes_per_second", "Between GPUs", " (--peer-bandwidth)",
                              rates.peer_bytes_per_second, sources.peer));
  }
  return named;
}

void print_heading(const Plan& plan) {
  const auto& [job, machine, rows, muon_rows] = plan;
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
           machine.is_given ? ".\nEach GB here is 10^9 bytes, so 1 GB as memory is sold is 1.07 GB"
                            : "",
           ".\nIn bf16, the logits take ", bytes_text(rows.front().forecast.memory.logit_bytes),
           " and the activations ", bytes_text(rows.front().forecast.memory.activation_bytes),
           ".\nForward and backward take ", time_text(rows.front().forecast.compute_seconds),
           " an iteration. The times rest on these rates:")
          .c_str());
  for (const NamedRate& rate : rates_of(plan)) {
    const std::string value = std::isinf(rate.value)
                                  ? "enough to use the memory"
                                  : text(std::setprecision(4), rate.value / rate.scale, rate.unit);
    std::printf("  %s: %s, %s%s\n", rate.title, value.c_str(), rate.source, rate.flag);
  }
  std::puts("");
}

constexpr const char* kLayout = "%-28s %8s %8s %8s %8s %8s %8s %9s  %-11s  %s\n";

void print_row(const Row& row) {
  const Forecast& found = row.forecast;
  const std::string fits =
      row.shortage == Shortage::none ? "yes" : text("no: ", name_of(row.shortage));
  std::printf(
      kLayout, text("  ", row.mode.name).c_str(), bytes_text(found.memory.peak_host_bytes).c_str(),
      bytes_text(found.memory.gpu_bytes).c_str(), bytes_text(found.memory.peak_gpu_bytes).c_str(),
      time_text(found.step_seconds).c_str(), time_text(found.backward_seconds).c_str(),
      time_text(found.seconds_to_hide).c_str(), ratio_text(row).c_str(), found.bound, fits.c_str());
}

void print_table(const Plan& plan) {
  std::printf(kLayout, "", "host", "GPU", "peak", "step", "backward", "to hide", "iteration",
              "bound", "fits");
  for (const NamedPrecision& precision : kPrecisions) {
    std::puts(precision.name);
    for (const Row& row : plan.rows) {
      if (row.precision == &precision) print_row(row);
    }
  }
  if (!plan.muon_rows.empty()) std::puts("Muon with AdamW");
  std::ranges::for_each(plan.muon_rows, print_row);
}

}  // namespace

void print_plan_json(const Plan& plan) {
  const auto& [job, machine, rows, muon_rows] = plan;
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
               {"link_source", machine.sources.link}});
  for (const NamedRate& rate : rates_of(plan))
    json["rates"][rate.key] = {{"value", rate.value}, {"source", rate.source}};
  const auto flags = flags_of(plan);
  json["flags"] = flags ? Json(*flags) : Json();
  for (const Row& row : rows) json["options"].push_back(json_of(row));
  json["muon_options"] = Json::array();
  for (const Row& row : muon_rows) json["muon_options"].push_back(json_of(row));
  print_json(json);
}

void print_plan(const Plan& plan) {
  print_heading(plan);
  print_table(plan);
  std::puts(R"(
Memory is each rank's, for a bf16 model unless the row says otherwise. "GPU" is weights, gradients
and buffers, and "peak" also counts activations and logits. Times are estimates. "backward" is the
work on each micro-batch's gradients, and "to hide" the compute that an iteration needs for all the
work to overlap. "iteration" is an iteration's time over that of forward and backward, with
overlap_forward where gradients are offloaded, and "bound" is what the GPU mostly waits for.
)");
  if (const std::int64_t params = plan.job.params(); params < 1000)
    std::puts(text("For billions of parameters, write ", params, "B.").c_str());
  if (const std::int64_t trained = plan.job.trained_params();
      plan.job.is_frozen() && trained < 1000)
    std::puts(
        text("For millions of trained parameters, write --trainable ", trained, "M.").c_str());
  std::puts(verdict_of(plan).c_str());
}

}  // namespace offstep::bench
