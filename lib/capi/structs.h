// Converts between the C structs and the engine's types.
#pragma once

#include <algorithm>
#include <cstring>

#include "lib/base/error.h"
#include "lib/engine/engine.h"
#include "offstep/offstep.h"

namespace offstep::capi {

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(Fault::invalid_argument, name, " is null");
  return *pointer;
}

template <class T>
std::span<T> required(T* pointer, std::size_t count, const char* name) {
  if (count > 0) required(pointer, name);
  return {pointer, count};
}

inline const char* or_empty(const char* text) {
  return text != nullptr ? text : "";
}

// Every struct has had one size so far. When one grows, its older sizes must be taken here too,
// with defaults for the fields that they lack.
template <class Struct>
Struct& sized(Struct* pointer, const char* name) {
  const std::size_t size = required(pointer, name).size;
  if (size != sizeof(Struct)) {
    fail(Fault::invalid_argument, name, ".size is ", size, ", where this library expects ",
         sizeof(Struct), ". The struct was not initialised, or comes from a newer offstep.h");
  }
  return *pointer;
}

// Writes no more than the caller's struct holds.
template <class Struct>
void initialise(Struct* pointer, std::size_t size, Struct defaults) {
  if (pointer == nullptr) return;
  defaults.size = size;
  std::memset(pointer, 0, size);
  std::memcpy(pointer, &defaults, std::min(size, sizeof defaults));
}

Options from_c(const offstep_config& config);
Group from_c(const offstep_group& group);
TensorSpec from_c(const offstep_tensor& tensor);
StepRequest from_c(const offstep_step_options& options);
std::int32_t to_c(Format format);
offstep_group to_c(const Group& group);
offstep_state to_c(const Tensor& tensor);
offstep_stats to_c(const Stats& stats);

}  // namespace offstep::capi
