// What the commands share in reporting.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "lib/base/numbers.h"

namespace offstep::bench {

using Json = nlohmann::ordered_json;

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

inline void print_json(const Json& json) {
  std::puts(json.dump().c_str());
}

inline void warn_if_small(std::int64_t params) {
  if (params >= 50'000'000) return;
  std::puts("At this size caches and wake-ups count for much: use 100M or more to measure memory.");
}

// Shows progress: on a terminal as one line that is rewritten, and in a log every few seconds.
class Status {
 public:
  Status() = default;
  Status(const Status&) = delete;
  Status& operator=(const Status&) = delete;
  ~Status() {
    if (is_terminal_) show("");
  }

  void show(const std::string& line) {
    if (is_terminal_) {
      std::fprintf(stderr, "\r\033[K%s", line.c_str());
    } else if (now_seconds() > last_seconds_ + 10) {
      std::fprintf(stderr, "%s\n", line.c_str());
      last_seconds_ = now_seconds();
    }
  }

 private:
  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  double last_seconds_ = now_seconds();
};

}  // namespace offstep::bench
