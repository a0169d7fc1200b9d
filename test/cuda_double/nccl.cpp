// The stand-in for libnccl.so.2. Ranks are threads, each with a device of the CUDA double.
#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "gpu/nccl_abi.h"
#include "test/cuda_double/collective.h"
#include "test/cuda_double/state.h"

namespace nccl = offstep::gpu::nccl;
using namespace cuda_double;

namespace {

constexpr nccl::Result kCudaError = 1, kInvalidUsage = 5, kRemoteError = 6;

const std::map<int, reference::Format> kFormats = {{nccl::kBfloat16, reference::Format::bf16},
                                                   {nccl::kFloat16, reference::Format::fp16},
                                                   {nccl::kFloat32, reference::Format::fp32}};

struct Round {
  std::vector<Part> parts;
  int issued = 0, arrived = 0;
  bool done = false;
};

struct Clique {
  int size = 0;
  std::map<int, int> devices;  // by rank
  std::map<std::int64_t, std::shared_ptr<Round>> rounds;
  nccl::Result error = nccl::kSuccess;
};

struct Communicator {
  std::shared_ptr<Clique> clique;
  int rank;
  CUcontext context;
  bool blocks;
  std::int64_t issued = 0;
  bool aborted = false, finalized = false;
  std::map<int, std::pair<reference::Format, double>> scaled_sums =
      {};                               // by op: its type and its scalar
  std::function<void()> unqueued = {};  // a non-blocking call takes effect only once it is polled
};

std::map<nccl::Comm, std::shared_ptr<Communicator>> communicators;
std::map<std::string, std::weak_ptr<Clique>> cliques;

template <class Body>
nccl::Result nccl_call(const char* name, Body body) {
  nccl::Result result = nccl::kSuccess;
  const CUresult refused = driver_call(name, [&](Call& call) { result = body(call); });
  return refused == CUDA_SUCCESS ? result : kCudaError;
}

std::shared_ptr<Communicator> live(const Call& call, nccl::Comm handle) {
  call.require(communicators.contains(handle), "not a live communicator");
  return communicators[handle];
}

// Runs on the rank's stream, and holds it up as a kernel would.
void take_part(Communicator& comm, Round& round, bool is_lost) {
  Lock lock(state().mutex);
  Clique& clique = *comm.clique;
  if (is_lost && state().settings.loss_is_reported) clique.error = kRemoteError;
  if (!is_lost && !comm.aborted && clique.error == nccl::kSuccess &&
      ++round.arrived == clique.size) {
    carry_out(round.parts);
    round.done = true;
  }
  state().progress.notify_all();
  state().progress.wait(
      lock, [&] { return round.done || comm.aborted || clique.error != nccl::kSuccess; });
  if (round.done) return;
  round.arrived = -clique.size;
  const Part& own = round.parts[comm.rank];
  std::memset(own.output, 0x7F, own.count);
}

nccl::Result issue(const char* name, nccl::Comm handle, Part part, void* stream,
                   int op = nccl::kSum) {
  return nccl_call(name, [&](Call& call) {
    const auto comm = live(call, handle);
    Clique& clique = *comm->clique;
    call.require(!comm->unqueued, "the last call is still in progress");
    call.require(comm->context == call.context(), "the communicator is of another GPU");
    if (op != nccl::kSum) {
      const auto found = comm->scaled_sums.find(op);
      call.require(found != comm->scaled_sums.end() && found->second.first == part.format,
                   "the op is not a live one of this type");
      part.scale = found->second.second;
    }
    const bool reduces = part.kind == OFFSTEP_REDUCE_SCATTER;
    const std::size_t bytes = part.count * (reduces ? size_of(part.format) : 1);
    const Span input = on_device(call, std::bit_cast<CUdeviceptr>(part.input),
                                 reduces ? bytes * clique.size : bytes);
    const Span output = on_device(call, std::bit_cast<CUdeviceptr>(part.output),
                                  part.kind == OFFSTEP_ALL_GATHER ? bytes * clique.size : bytes);
    part.input = input.data;
    part.output = output.data;

    const std::int64_t number = ++comm->issued;
    auto& shared = clique.rounds[number];
    if (!shared) shared = std::make_shared<Round>(Round{std::vector(clique.size, part)});
    const std::shared_ptr<Round> round = shared;
    if (!part.matches(round->parts[comm->rank])) {
      clique.error = kInvalidUsage;
      state().progress.notify_all();
      call.violation("the ranks' collectives differ in order, count or type");
    }
    round->parts[comm->rank] = part;
    if (++round->issued == clique.size) clique.rounds.erase(number);

    const Settings& settings = state().settings;
    const bool is_lost = comm->rank == settings.lost_rank && number >= settings.lost_at_collective;
    // Counted until the operation is dropped, which a lost context does without running it.
    int* in_flight = &state().collectives_in_flight[comm->context->ordinal];
    ++*in_flight;
    const std::shared_ptr<int> counted(in_flight, [](int* count) { --*count; });
    comm->unqueued = [=, &target = call.stream(static_cast<CUstream>(stream))] {
      target.push({.work = [comm, round, is_lost, counted] { take_part(*comm, *round, is_lost); },
                   .uses = {input.region, output.region}});
    };
    if (!comm->blocks) return nccl::kInProgress;
    std::exchange(comm->unqueued, {})();
    return nccl::kSuccess;
  });
}

template <class Read>
nccl::Result describe(const char* name, nccl::Comm handle, int* answer, Read read) {
  return nccl_call(name, [&](Call& call) {
    *answer = read(*live(call, handle));
    return nccl::kSuccess;
  });
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(nccl::Result result) {
  return result == kRemoteError ? "remote process exited or there was a network error" : "an error";
}

nccl::Result ncclGetUniqueId(nccl::UniqueId* id) {
  return nccl_call("ncclGetUniqueId", [&](Call&) {
    static int made = 0;
    *id = {};
    std::ranges::copy(std::to_string(++made), id->bytes.begin());
    return nccl::kSuccess;
  });
}

nccl::Result ncclCommInitRankConfig(nccl::Comm* handle, int size, nccl::UniqueId id, int rank,
                                    nccl::Config* config) {
  return nccl_call("ncclCommInitRankConfig", [&](Call& call) {
    std::weak_ptr<Clique>& known = cliques[id.bytes.data()];
    const auto clique = known.expired() ? std::make_shared<Clique>() : known.lock();
    known = clique;
    call.require(clique->size == 0 || clique->size == size, "the ranks differ on their number");
    clique->size = size;
    for (const auto& [other, device] : clique->devices) {
      if (other == rank || device == call.context()->ordinal) clique->error = kInvalidUsage;
    }
    clique->devices[rank] = call.context()->ordinal;
    const bool blocks = config == nullptr || config->blocking != 0;
    const auto comm =
        std::make_shared<Communicator>(Communicator{clique, rank, call.context(), blocks});
    communicators[*handle = comm.get()] = comm;
    ++state().communicators;
    state().progress.notify_all();
    if (!blocks) return nccl::kInProgress;
    state().progress.wait(call.lock, [&] { return std::ssize(clique->devices) == size; });
    return clique->error;
  });
}

nccl::Result ncclCommGetAsyncError(nccl::Comm handle, nccl::Result* result) {
  return describe("ncclCommGetAsyncError", handle, result, [](Communicator& comm) {
    const Clique& clique = *comm.clique;
    if (clique.error != nccl::kSuccess) return clique.error;
    if (!comm.unqueued) {
      return std::ssize(clique.devices) < clique.size ? nccl::kInProgress : nccl::kSuccess;
    }
    std::exchange(comm.unqueued, {})();
    return nccl::kInProgress;
  });
}

nccl::Result ncclCommAbort(nccl::Comm handle) {
  releasing_call("ncclCommAbort", [&](Call& call) {
    const auto comm = live(call, handle);
    comm->aborted = true;
    comm->unqueued = {};
    communicators.erase(handle);
    --state().communicators;
    state().progress.notify_all();
  });
  return nccl::kSuccess;
}

nccl::Result ncclCommFinalize(nccl::Comm handle) {
  return nccl_call("ncclCommFinalize", [&](Call& call) {
    const auto comm = live(call, handle);
    comm->unqueued = [&finalized = comm->finalized] { finalized = true; };
    return nccl::kInProgress;
  });
}

nccl::Result ncclCommDestroy(nccl::Comm handle) {
  releasing_call("ncclCommDestroy", [&](Call& call) {
    call.require(live(call, handle)->finalized, "this would block, with no time limit");
  });
  return ncclCommAbort(handle);
}

nccl::Result ncclCommCount(nccl::Comm handle, int* count) {
  return describe("ncclCommCount", handle, count, [](auto& comm) { return comm.clique->size; });
}

nccl::Result ncclCommUserRank(nccl::Comm handle, int* rank) {
  return describe("ncclCommUserRank", handle, rank, [](auto& comm) { return comm.rank; });
}

nccl::Result ncclCommCuDevice(nccl::Comm handle, int* device) {
  return describe("ncclCommCuDevice", handle, device,
                  [](auto& comm) { return comm.context->ordinal; });
}

nccl::Result ncclRedOpCreatePreMulSum(int* op, const std::byte* scalar, int type, int residence,
                                      nccl::Comm handle) {
  return nccl_call("ncclRedOpCreatePreMulSum", [&](Call& call) {
    call.require(residence == nccl::kScalarHostImmediate, "the scalar is not on the device");
    const reference::Format format = kFormats.at(type);
    auto& sums = live(call, handle)->scaled_sums;
    call.require(sums.empty(), "an earlier op was never destroyed");
    sums[*op = 5] = {format, reference::decode({scalar, scalar + size_of(format)}, format)[0]};
    return nccl::kSuccess;
  });
}

nccl::Result ncclRedOpDestroy(int op, nccl::Comm handle) {
  return nccl_call("ncclRedOpDestroy", [&](Call& call) {
    const auto comm = live(call, handle);
    call.require(!comm->unqueued, "the last call is still in progress");
    call.require(comm->scaled_sums.erase(op) == 1, "not a live op");
    return nccl::kSuccess;
  });
}

nccl::Result ncclReduceScatter(const std::byte* input, std::byte* output, std::int64_t count,
                               int type, int op, nccl::Comm comm, void* stream) {
  if (!kFormats.contains(type)) return kInvalidUsage;
  return issue("ncclReduceScatter", comm,
               {OFFSTEP_REDUCE_SCATTER, input, output, count, kFormats.at(type)}, stream, op);
}

nccl::Result ncclAllGather(const std::byte* input, std::byte* output, std::int64_t count, int type,
                           nccl::Comm comm, void* stream) {
  if (type != nccl::kUint8) return kInvalidUsage;
  return issue("ncclAllGather", comm, {OFFSTEP_ALL_GATHER, input, output, count, {}}, stream);
}

nccl::Result ncclBroadcast(const std::byte* input, std::byte* output, std::int64_t count, int type,
                           int root, nccl::Comm comm, void* stream) {
  if (type != nccl::kUint8 || root != 0) return kInvalidUsage;
  return issue("ncclBroadcast", comm, {OFFSTEP_BROADCAST, input, output, count, {}}, stream);
}

}  // extern "C"
