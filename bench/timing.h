#pragma once

#include "lib/base/numbers.h"

namespace offstep::bench {

template <class Action>
double seconds_of(Action action) {
  const double start = now_seconds();
  action();
  return now_seconds() - start;
}

}  // namespace offstep::bench
