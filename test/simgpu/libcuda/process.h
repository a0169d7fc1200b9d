// What the simulator's three libraries share, beyond the double's state.
#pragma once

#include "test/cuda_double/state.h"

namespace simgpu {

// Which of the machine's GPUs this process knows by this number, given CUDA_VISIBLE_DEVICES.
int physical_device(int ordinal);
// Like CUDA, reads CUDA_VISIBLE_DEVICES anew only until the process has used a GPU.
int visible_device_count();

bool has_context(const cuda_double::State& state);

}  // namespace simgpu

// Says, on stderr and in the next error's text, that the simulator lacks this call.
extern "C" void simgpu_refuse(const char* name);
