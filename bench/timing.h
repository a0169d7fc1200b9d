#pragma once

#include <algorithm>
#include <vector>

#include "lib/base/numbers.h"

namespace offstep::bench {

template <class Action>
double seconds_of(Action action) {
  const double start = now_seconds();
  action();
  return now_seconds() - start;
}

inline double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace offstep::bench
