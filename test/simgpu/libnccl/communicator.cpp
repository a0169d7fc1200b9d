// Making, splitting and ending communicators.
#include "test/simgpu/libnccl/communicator.h"

#include <algorithm>
#include <cstdio>
#include <set>

using namespace simgpu;
using cuda_double::Clock;

namespace {

std::atomic<Clock::time_point> last_chance = Clock::time_point::max();

auto& communicators() {
  static auto* const live = new std::map<ncclComm_t, std::shared_ptr<ncclComm>>;
  return *live;
}

// Every rank's value, on the host. Empty if the communicator was aborted.
template <class T>
std::vector<T> gather_on_host(ncclComm& comm, T own) {
  std::vector<T> all(comm.size);
  std::vector<Message> sends, receives;
  for (int peer = 0; peer < comm.size; ++peer) {
    sends.push_back({peer, 0, std::as_writable_bytes(std::span(&own, 1))});
    receives.push_back({peer, 0, std::as_writable_bytes(std::span(&all[peer], 1))});
  }
  if (comm.mesh.exchange(sends, receives) != Mesh::Outcome::kDone) all.clear();
  return all;
}

ncclResult_t meet_ranks(ncclComm& comm) {
  if (!comm.mesh.connect_all()) return ncclSystemError;
  const std::vector<int> devices = gather_on_host(comm, physical_device(comm.context->ordinal));
  if (devices.empty()) return ncclSystemError;
  if (std::ssize(std::set(devices.begin(), devices.end())) == comm.size) return ncclSuccess;
  cuda_double::last_complaint() = "Duplicate GPU detected: two ranks are on one GPU";
  return ncclInvalidUsage;
}

ncclResult_t join(ncclComm_t* handle, const std::string& name, int size, int rank, bool blocks) {
  std::shared_ptr<ncclComm> comm;
  const cudaError_t error = runtime_call("ncclCommInitRank", [&](Call& call) {
    call.require(rank >= 0 && rank < size, "the rank is not among the ranks");
    comm = std::make_shared<ncclComm>(name, size, rank, call.context());
    communicators()[*handle = comm.get()] = comm;
  });
  if (error != cudaSuccess) return result_of(error);
  if (blocks) {
    const WithoutGil released;
    return comm->status = meet_ranks(*comm);
  }
  std::thread([comm] { comm->status = meet_ranks(*comm); }).detach();
  return ncclInProgress;
}

ncclResult_t wait_for_work(const char* name, ncclComm_t comm) {
  const WithoutGil released;
  return communicator_call(name, comm, [&](Call& call) {
    if (const auto mark = comm->last_work) state().progress.wait(call.lock, [&] { return *mark; });
  });
}

}  // namespace

ncclComm::ncclComm(const std::string& name, int size, int rank, CUcontext context)
    : name(name), size(size), rank(rank), context(context), mesh(name, size, rank, [this] {
        return aborted || Clock::now() > last_chance.load();
      }) {}

bool simgpu::is_live(ncclComm_t comm) {
  return communicators().contains(comm);
}

ncclResult_t simgpu::result_of(cudaError_t error) {
  if (error == cudaSuccess) return ncclSuccess;
  cudaGetLastError();  // it is NCCL's to report
  return error == cudaErrorInvalidValue ? ncclInvalidArgument : ncclUnhandledCudaError;
}

// What the stubs call.
extern "C" int simgpu_refuse_nccl(const char* name) {
  simgpu_refuse(name);
  return ncclInvalidUsage;
}

// For a process that is ending, which a collective that has lost its peer must not hold up.
extern "C" void simgpu_give_up_collectives_in(int seconds) {
  last_chance = Clock::now() + std::chrono::seconds(seconds);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSuccess ? "no error" : ncclGetLastError(nullptr);
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return cuda_double::last_complaint().c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "simgpu-nccl-%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return join(comm, id.internal, size, rank, config == nullptr || config->blocking != 0);
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* /*config*/) {
  if (const ncclResult_t result = wait_for_work(__func__, comm)) return result;
  const WithoutGil released;
  const std::array own = {color, key, comm->rank};
  auto members = gather_on_host(*comm, own);
  if (members.empty()) return ncclRemoteError;
  const std::string name =
      comm->name + '.' + std::to_string(++comm->splits) + '.' + std::to_string(color);
  *child = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  std::erase_if(members, [&](const auto& member) { return member[0] != color; });
  const auto rank = std::ranges::count_if(members, [&](const auto& other) { return other < own; });
  return join(child, name, static_cast<int>(members.size()), static_cast<int>(rank), true);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  return communicator_call(__func__, comm, [&](Call&) { *status = comm->status; });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return communicator_call(__func__, comm, [&](Call&) { *size = comm->size; });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return communicator_call(__func__, comm, [&](Call&) { *rank = comm->rank; });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return communicator_call(__func__, comm, [&](Call&) { *device = comm->context->ordinal; });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return wait_for_work(__func__, comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return communicator_call(__func__, comm, [&](Call&) {
    comm->aborted = true;
    communicators().erase(comm);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const ncclResult_t result = wait_for_work(__func__, comm);
  return result != ncclSuccess ? result : ncclCommAbort(comm);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
