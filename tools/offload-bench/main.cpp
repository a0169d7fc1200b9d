// offload-bench's command line.
#include <CLI/CLI.hpp>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "lib/base/error.h"
#include "lib/host/arena.h"
#include "tools/offload-bench/step.h"

namespace {

// "8B", "1.5b", "350M", "7e9" or "134217728".
std::int64_t parse_count(const std::string& word) {
  double value = 0;
  const char* end = word.data() + word.size();
  const char* rest = std::from_chars(word.data(), end, value).ptr;
  if (rest + 1 == end) {
    const std::size_t power = std::string_view("kmbt").find(static_cast<char>(std::tolower(*rest)));
    if (power != std::string_view::npos) {
      value = std::round(value * std::pow(1000.0, power + 1));
      ++rest;
    }
  }
  if (rest != end || !(value >= 1 && value <= 1e15) || value != std::floor(value)) {
    fail(offstep::Fault::invalid_argument,
         "--params must be a count such as 350M, 1.5B or 7e9, not \"", word, "\"");
  }
  return static_cast<std::int64_t>(value);
}

int run(int argc, char** argv) {
  CLI::App app("Measures offstep's AdamW step on this machine.", "offload-bench");
  app.set_version_flag("--version", OFFSTEP_VERSION);

  offstep::bench::StepArguments arguments;
  std::string params = std::to_string(arguments.params);
  CLI::App& step = *app.add_subcommand("step", "Time the step beside this machine's memory roof");
  step.add_option("--params", params, "How many parameters, such as 350M or 1.5B (default: 134M)");
  step.add_option("--threads", arguments.threads, "Worker threads (default: one for each core)")
      ->check(CLI::Range(1, offstep::host::kMaxThreads));
  step.add_option("--repeats", arguments.repeats, "Timed rounds (default: 15)")
      ->check(CLI::Range(1, 100000));
  step.add_flag("--json", arguments.json, "Print one JSON object");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  if (!step) fail(offstep::Fault::invalid_argument, "name a command, such as \"step\"; see --help");
  arguments.params = parse_count(params);
  offstep::bench::run_step(arguments);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "offload-bench: %s\n", error.what());
    return 2;
  }
}
