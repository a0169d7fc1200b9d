// Puts transfers on their stream. Those of one group run as one, as NCCL's do.
#include <utility>

#include "test/simgpu/libnccl/communicator.h"

using namespace simgpu;

namespace {

using Place = std::pair<std::shared_ptr<ncclComm>, CUstream_st*>;

thread_local int group_depth = 0;
thread_local std::vector<std::pair<Place, std::vector<Transfer>>> grouped;

// Holds up its stream as a kernel would.
void carry_out(ncclComm& comm, const std::vector<Transfer>& transfers) {
  std::vector<Message> sends, receives;
  for (const Transfer& transfer : transfers) {
    sends.insert(sends.end(), transfer.sends.begin(), transfer.sends.end());
    receives.insert(receives.end(), transfer.receives.begin(), transfer.receives.end());
  }
  const auto outcome =
      comm.status == ncclSuccess ? comm.mesh.exchange(sends, receives) : Mesh::Outcome::kGaveUp;
  if (outcome == Mesh::Outcome::kDone) {
    for (const Transfer& transfer : transfers) transfer.finish();
  }
  const cuda_double::Lock lock(state().mutex);
  --state().collectives_in_flight[comm.context->ordinal];
  if (outcome != Mesh::Outcome::kMismatch) return;
  comm.status = ncclInvalidUsage;
  state().violations.emplace_back("the ranks' NCCL calls differ in order, count or type");
}

double seconds_to_send(const ncclComm& comm, const std::vector<Transfer>& transfers) {
  std::size_t bytes = 0;
  for (const Transfer& transfer : transfers) {
    for (const Message& message : transfer.sends)
      bytes += message.peer != comm.rank ? message.bytes.size() : 0;
  }
  return cuda_double::seconds_at(state().settings.peer_bytes_per_second, bytes);
}

void flush_group() {
  for (auto& [place, transfers] : std::exchange(grouped, {})) {
    const auto& [comm, stream] = place;
    ++state().collectives_in_flight[comm->context->ordinal];
    const cuda_double::Mark before = std::exchange(comm->last_work, cuda_double::make_mark());
    const double seconds = seconds_to_send(*comm, transfers);
    stream->push({
        .work = [comm = comm, transfers = std::move(transfers)] { carry_out(*comm, transfers); },
        .seconds = seconds,
        .awaits = before,
        .reaches = comm->last_work,
    });
  }
}

}  // namespace

void simgpu::submit(Call& call, ncclComm& comm, cudaStream_t stream, Transfer transfer) {
  const Place place = {comm.shared_from_this(), &stream_of(call, stream)};
  call.require(comm.status != ncclInProgress, "the communicator is still being made");
  call.require(place.second->context == comm.context, "the stream is of another GPU");
  if (place.second->capture) {
    simgpu_refuse("capturing an NCCL call in a graph");
    throw cuda_double::Refusal{CUDA_ERROR_NOT_SUPPORTED};
  }
  if (grouped.empty() || grouped.back().first != place) grouped.push_back({place, {}});
  grouped.back().second.push_back(std::move(transfer));
  if (group_depth == 0) flush_group();
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  const cuda_double::Lock lock(state().mutex);
  if (--group_depth == 0) flush_group();
  return ncclSuccess;
}
