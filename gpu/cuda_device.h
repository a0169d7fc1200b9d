#pragma once

#include "lib/device/device.h"
#include "lib/plan/types.h"

namespace offstep::gpu {

// Loads the CUDA driver, and shares the GPU's primary context with the CUDA runtime.
std::unique_ptr<device::Device> open_cuda(int ordinal);

inline std::unique_ptr<device::Device> open_device(int number) {
  return number == kHost ? device::open_host() : open_cuda(number);
}

}  // namespace offstep::gpu
