#include "lib/hooks/environment.h"

#include <charconv>
#include <cstdlib>
#include <limits>
#include <string_view>

#include "lib/base/error.h"

namespace offstep::hooks {
namespace {

template <class Number>
void read_number(const char* name, Number least, Number& number) {
  const std::string_view value = or_empty(std::getenv(name));
  if (value.empty()) return;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), number);
  if (error != std::errc() || end != value.end() || !(number >= least)) {
    fail(Fault::invalid_argument, name, " must be a ", least > 0 ? "positive " : "",
         std::is_integral_v<Number> ? "whole " : "", "number, not \"", value, '"');
  }
}

void read_choice(const char* name, std::int32_t& chosen,
                 std::initializer_list<std::pair<std::string_view, int>> choices) {
  const std::string_view value = or_empty(std::getenv(name));
  if (value.empty()) return;
  std::string names;
  for (const auto& [choice, code] : choices) {
    if (choice == value) return void(chosen = code);
    names += text(names.empty() ? "" : ", ", choice);
  }
  fail(Fault::invalid_argument, name, " must be one of ", names, ", not \"", value, '"');
}

}  // namespace

void apply_environment(offstep_hooks_config& hooks, offstep_config& engine) {
  read_choice("OFFSTEP_MASTER_WEIGHTS", engine.master_weights, {{"0", 0}, {"1", 1}});
  read_choice("OFFSTEP_MOMENTS", engine.moments,
              {{"bf16", OFFSTEP_BF16}, {"fp32", OFFSTEP_FP32}, {"int8", OFFSTEP_INT8}});
  read_choice("OFFSTEP_TRANSFER", engine.transfer,
              {{"auto", OFFSTEP_TRANSFER_AUTO},
               {"stream", OFFSTEP_TRANSFER_STREAM},
               {"in_place", OFFSTEP_TRANSFER_IN_PLACE}});
  read_number("OFFSTEP_MAX_GRAD_NORM", std::numeric_limits<double>::min(), hooks.max_grad_norm);
  read_number<std::int64_t>("OFFSTEP_BUCKET_BYTES", 1, engine.bucket_bytes);
  read_number<std::uint64_t>("OFFSTEP_SEED", 0, hooks.seed);
}

}  // namespace offstep::hooks
