#pragma once

#include "lib/device/device.h"

namespace offstep::gpu {

// Loads the CUDA driver, and shares the GPU's primary context with the CUDA runtime.
std::unique_ptr<device::Device> open_cuda(int ordinal);

}  // namespace offstep::gpu
