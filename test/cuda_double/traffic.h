// Makes copies and the workers' passes wait for their share of the host's memory bandwidth.
#pragma once

#include <cstdint>

#include "test/cuda_double/bandwidth.h"

namespace cuda_double {

// The part of an asynchronous copy that is in host memory.
struct Crossing {
  const std::byte* host = nullptr;
  std::size_t bytes = 0;
  bool to_host = false;
};

// Each sleeps until its bytes have moved, and does nothing unless Settings give the host a rate.
void cross_link(int device, const Crossing& crossing);
void pass_over(std::span<const Access> pass);

// All that those two have moved.
std::int64_t host_traffic_bytes();

}  // namespace cuda_double
