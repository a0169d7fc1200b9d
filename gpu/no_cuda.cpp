// Stands in for the backend when the build leaves it out.
#include "gpu/backend.h"
#include "lib/base/error.h"

namespace offstep::gpu {
namespace {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... what) {
  fail(Fault::device, "cannot use ", what..., ": this build was made with -Dcuda=false");
}

}  // namespace

std::unique_ptr<device::Device> open_cuda(int ordinal) {
  refuse("GPU ", ordinal);
}

nccl::UniqueId make_nccl_id() {
  refuse("NCCL");
}

std::unique_ptr<ranks::Collectives> borrow_nccl(nccl::Comm /*comm*/,
                                                const ranks::Setup& /*setup*/) {
  refuse("NCCL");
}

std::unique_ptr<ranks::Collectives> open_nccl(const nccl::UniqueId& /*id*/,
                                              RankPosition /*position*/,
                                              const ranks::Setup& /*setup*/) {
  refuse("NCCL");
}

}  // namespace offstep::gpu
