// A communicator of the simulated NCCL, and the work that is queued on it.
#pragma once

#include <nccl.h>

#include <map>

#include "test/simgpu/libcudart/runtime.h"
#include "test/simgpu/libnccl/mesh.h"

struct ncclComm : std::enable_shared_from_this<ncclComm> {
  ncclComm(const std::string& name, int size, int rank, CUcontext context);

  const std::string name;
  const int size, rank;
  CUctx_st* const context;
  std::atomic<ncclResult_t> status = ncclInProgress;
  std::atomic<bool> aborted = false;
  simgpu::Mesh mesh;
  cuda_double::Mark last_work;  // its calls run in the order that they were made, on any stream
  int splits = 0;
  std::map<ncclRedOp_t, double> scaled_sums;  // the scalar of each live PreMulSum
};

namespace simgpu {

// What one call sends and receives, and what it then does with what came.
struct Transfer {
  std::vector<Message> sends, receives;
  std::shared_ptr<std::vector<std::byte>> arrivals;  // what `receives` point into
  std::function<void()> finish;
};

// Queues it now, or at the end of the open group.
void submit(Call& call, ncclComm& comm, cudaStream_t stream, Transfer transfer);

bool is_live(ncclComm_t comm);
ncclResult_t result_of(cudaError_t error);

template <class Body>
ncclResult_t communicator_call(const char* name, ncclComm_t comm, Body body) {
  return result_of(runtime_call(name, [&](Call& call) {
    call.require(is_live(comm), "not a live communicator");
    body(call);
  }));
}

}  // namespace simgpu
