// Graph capture, and what it forbids.
#include <utility>

#include "test/cuda_double/state.h"

namespace cuda_double {
namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool is_open(const std::shared_ptr<CUgraph_st>& capture) {
  return capture && capture->is_open;
}

[[noreturn]] void spoil(const Call& call, CUgraph_st& capture, const char* what) {
  capture.is_invalid = true;
  call.violation(what, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

}  // namespace

void Call::record(CUevent_st& event, CUstream_st& stream) const {
  require(event.context == stream.context, "the event and the stream are of different GPUs");
  event.capture = stream.capture;
  event.mark = stream.capture ? nullptr : make_mark();
  if (event.mark) stream.push({.reaches = event.mark});
}

void Call::wait(CUstream_st& stream, const CUevent_st& event) const {
  if (is_open(event.capture)) {
    stream.capture = event.capture;
  } else if (stream.capture && event.mark) {
    spoil(*this, *stream.capture, "a capturing stream waits for work outside its graph");
  } else if (event.mark) {
    stream.push({.awaits = event.mark});
  }
}

void Call::require_not_captured(const std::shared_ptr<CUgraph_st>& capture) const {
  if (is_open(capture)) spoil(*this, *capture, "the host waits for work that is being captured");
}

void Call::require_no_capture() const {
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& [handle, capture] : state().graphs) {
    const bool applies =
        capture->owner == std::this_thread::get_id() ||
        (capture->restricts_all_threads && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
    if (capture->is_open && applies) spoil(*this, *capture, "called while a graph is captured");
  }
}

}  // namespace cuda_double

using namespace cuda_double;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return driver_call("cuStreamBeginCapture", [&](Call& call) {
    static std::uint64_t captures = 0;
    CUstream_st& stream = call.stream(handle);
    call.require(handle != nullptr && !stream.capture, "this stream cannot begin a capture");
    stream.capture = std::make_shared<CUgraph_st>(
        CUgraph_st{++captures, handle, mode == CU_STREAM_CAPTURE_MODE_GLOBAL});
    if (mode == CU_STREAM_CAPTURE_MODE_RELAXED) stream.capture->owner = {};
    state().graphs[stream.capture.get()] = stream.capture;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return driver_call("cuStreamEndCapture", [&](Call& call) {
    const auto capture = call.stream(handle).capture;
    if (!capture || capture->origin != handle) call.violation("this stream began no capture");
    capture->is_open = false;
    for (auto& [other, stream] : state().streams) {
      if (stream->capture == capture) stream->capture.reset();
    }
    for (CUctx_st& context : state().contexts) {
      if (context.null_stream && context.null_stream->capture == capture) {
        context.null_stream->capture.reset();
        capture->is_invalid = true;
      }
    }
    *graph = capture->is_invalid ? nullptr : capture.get();
    if (!capture->is_invalid) return;
    state().graphs.erase(capture.get());
    call.violation("the capture was spoilt", CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return driver_call("cuStreamIsCapturing", [&](Call& call) {
    const auto& capture = call.stream(handle).capture;
    *status = !capture              ? CU_STREAM_CAPTURE_STATUS_NONE
              : capture->is_invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                    : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return releasing_call("cuGraphDestroy", [&](Call& call) {
    call.require(state().graphs.erase(graph) == 1, "not a live graph");
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
