// Stands in for the backend when the build leaves it out.
#include "gpu/cuda_device.h"
#include "lib/base/error.h"

namespace offstep::gpu {

std::unique_ptr<device::Device> open_cuda(int ordinal) {
  fail(Fault::device, "cannot use GPU ", ordinal, ": this build was made with -Dcuda=false");
}

}  // namespace offstep::gpu
