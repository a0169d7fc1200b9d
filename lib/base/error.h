#pragma once

#include <cstdint>
#include <exception>
#include <iomanip>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

namespace offstep {

// Mirrors offstep_status.
enum class Fault {
  invalid_argument = 1,
  out_of_memory,
  invalid_state,
  nonfinite,
  device,
  system,
  ranks
};

// An exception that carries the status that the C API will return.
class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

// glibc allocates a loaded library's thread-local data at its first use, and ends the process if it
// cannot. That use must therefore not be a thread's first std::bad_alloc.
inline void prepare_to_throw() {
  [[maybe_unused]] const std::exception_ptr none = std::current_exception();
}

inline const char* or_empty(const char* text) {
  return text != nullptr ? text : "";
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn]] void fail(Fault fault, const Parts&... parts) {
  throw Error(fault, text(parts...));
}

// Three significant digits, in powers of a thousand: "64.2 GB", "8.03B".
inline std::string scaled_text(double value, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; value >= 999.5 && unit + 1 != units.end(); ++unit) value /= 1000;
  return text(std::setprecision(3), value, *unit);
}

inline std::string bytes_text(std::int64_t bytes) {
  return scaled_text(static_cast<double>(bytes), {" B", " kB", " MB", " GB", " TB", " PB"});
}

inline std::string count_text(std::int64_t count) {
  return scaled_text(static_cast<double>(count), {"", "K", "M", "B", "T"});
}

}  // namespace offstep
