// What any C entry point needs: checks on its arguments, and a status in place of an exception.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <span>

#include "lib/base/error.h"
#include "offstep/offstep.h"

namespace offstep {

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

// For a struct that has only ever had one size.
template <class Struct>
Struct& sized(Struct* pointer, const char* name) {
  const std::size_t size = required(pointer, name).size;
  if (size != sizeof(Struct)) {
    fail(Fault::invalid_argument, name, ".size is ", size, ", where this library expects ",
         sizeof(Struct), ". The struct was not initialised, or comes from another offstep.h");
  }
  return *pointer;
}

// For a struct that has grown. The fields that an older caller's lacks are zero.
template <class Struct>
Struct grown(const Struct* pointer, const char* name, std::size_t older_size) {
  if (required(pointer, name).size != older_size) return sized(pointer, name);
  Struct whole{};
  std::memcpy(&whole, pointer, older_size);
  return whole;
}

// The same for a struct that is an output.
template <class Struct>
void fill_grown(Struct* pointer, const char* name, std::size_t older_size, Struct whole) {
  whole.size = required(pointer, name).size == older_size ? older_size : sized(pointer, name).size;
  std::memcpy(pointer, &whole, whole.size);
}

inline offstep_config whole_config(const offstep_config* config, const char* name) {
  offstep_config whole = grown(config, name, offsetof(offstep_config, clipping));
  whole.size = sizeof whole;
  return whole;
}

// Writes no more than the caller's struct holds.
template <class Struct>
void initialise(Struct* pointer, std::size_t size, Struct defaults) {
  if (pointer == nullptr) return;
  defaults.size = size;
  std::memset(pointer, 0, size);
  std::memcpy(pointer, &defaults, std::min(size, sizeof defaults));
}

// A fixed buffer, so that running out of memory can be reported. Each library has its own.
inline thread_local std::array<char, 2048> last_error{};

inline offstep_status report(Fault fault, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "offstep: %s", message);
  return static_cast<offstep_status>(fault);
}

template <class Body>
offstep_status guarded(Body body) noexcept {
  prepare_to_throw();
  [[maybe_unused]] const char* volatile allocated = last_error.data();  // for the same reason
  try {
    body();
    return OFFSTEP_OK;
  } catch (const Error& error) {
    return report(error.fault(), error.what());
  } catch (const std::bad_alloc&) {
    return report(Fault::out_of_memory, "out of host memory");
  } catch (const std::exception& error) {
    return report(Fault::system, error.what());
  } catch (...) {
    return report(Fault::system, "a callback threw an exception");
  }
}

}  // namespace offstep
