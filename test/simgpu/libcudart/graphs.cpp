// Graphs: a capture is a list of operations, and a launch queues them all on one stream.
#include "test/simgpu/libcudart/runtime.h"

using namespace simgpu;

struct CUgraphExec_st {
  std::vector<cuda_double::Operation> operations;
};

namespace {

const CUgraph_st& graph_of(const Call& call, cudaGraph_t graph) {
  call.require(state().graphs.contains(graph), "not a live graph");
  return *graph;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  auto exchanged = static_cast<CUstreamCaptureMode>(*mode);
  const CUresult result = cuThreadExchangeStreamCaptureMode(&exchanged);
  *mode = static_cast<cudaStreamCaptureMode>(exchanged);
  return note_error(result);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return forward_to(cuStreamBeginCapture, stream, static_cast<CUstreamCaptureMode>(mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return forward_to(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, std::size_t* count) {
  if (dependencies != nullptr || edges != nullptr || count != nullptr) {
    simgpu_refuse("asking cudaStreamGetCaptureInfo for dependencies");
    return note_error(CUDA_ERROR_NOT_SUPPORTED);
  }
  return runtime_call(__func__, [&](Call& call) {
    const auto& capture = stream_of(call, stream).capture;
    *status = !capture              ? cudaStreamCaptureStatusNone
              : capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                    : cudaStreamCaptureStatusActive;
    if (capture && id != nullptr) *id = capture->id;
    if (capture && graph != nullptr) *graph = capture.get();
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, std::size_t* count) {
  if (nodes != nullptr) {
    simgpu_refuse("asking cudaGraphGetNodes for more than their number");
    return note_error(CUDA_ERROR_NOT_SUPPORTED);
  }
  return runtime_call(__func__,
                      [&](Call& call) { *count = graph_of(call, graph).operations.size(); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return runtime_call(__func__, [&](Call& call) {
    *executable = new CUgraphExec_st{graph_of(call, graph).operations};
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return runtime_call(__func__, [&](Call& call) {
    for (const auto& operation : executable->operations) stream_of(call, stream).push(operation);
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return forward_to(cuGraphDestroy, graph);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
