// NCCL's collectives, each as who sends what to whom.
#include <algorithm>
#include <numeric>
#include <optional>

#include "test/simgpu/libnccl/communicator.h"
#include "test/simgpu/libnccl/reduction.h"

using namespace simgpu;

namespace {

constexpr int kEveryone = -1, kNobody = -2;

struct Collective {
  const char* name;  // the same at both ends
  const void* input;
  void* output;
  std::size_t count;  // in one message
  ncclDataType_t type;
  int to = kEveryone, from = kEveryone;
  bool scatters = false;  // each rank is sent its own row of the input
  std::optional<ncclRedOp_t> op = {};
  double scale = 1;
};

std::vector<int> ranks_among(const Call& call, const ncclComm& comm, int who) {
  call.require(who >= kNobody && who < comm.size, "there is no such rank");
  if (who == kNobody) return {};
  if (who != kEveryone) return {who};
  std::vector<int> all(comm.size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::span<std::byte> buffer_at(const Call& call, const ncclComm& comm, const void* pointer,
                               std::size_t bytes) {
  if (bytes == 0) return {};
  const Span span = span_at(call, pointer, bytes);
  call.require(span.region && span.region->contents, "not device memory");
  call.require(span.region->context == comm.context, "the memory is of another GPU");
  return {span.data, bytes};
}

Transfer plan_transfer(const Call& call, const ncclComm& comm, const Collective& what) {
  const std::vector<int> to = ranks_among(call, comm, what.to);
  const std::vector<int> from = ranks_among(call, comm, what.from);
  const std::size_t row = what.count * size_of(what.type);
  const auto rows = [](const std::vector<int>& ranks, bool each) {
    return each ? ranks.size() : std::min<std::size_t>(ranks.size(), 1);
  };
  const auto input = buffer_at(call, comm, what.input, row * rows(to, what.scatters));
  const auto output = buffer_at(call, comm, what.output, row * rows(from, !what.op));
  const std::uint64_t signature =
      std::hash<std::string_view>()(what.name) + (what.op ? 16 * what.type + *what.op : 0);

  // Nothing is written until all is sent, as the output may be the input.
  Transfer transfer;
  transfer.arrivals = std::make_shared<std::vector<std::byte>>(row * from.size());
  const std::span<std::byte> arrivals = *transfer.arrivals;
  for (const int peer : to) {
    transfer.sends.push_back({peer, signature, input.subspan(what.scatters ? peer * row : 0, row)});
  }
  for (std::size_t i = 0; i < from.size(); ++i) {
    transfer.receives.push_back({from[i], signature, arrivals.subspan(i * row, row)});
  }
  transfer.finish = [=, type = what.type, op = what.op, scale = what.scale] {
    if (op) return reduce_rows(arrivals, output, type, *op, scale);
    std::ranges::copy(arrivals, output.begin());
  };
  return transfer;
}

ncclResult_t issue(ncclComm_t comm, cudaStream_t stream, Collective what) {
  if (what.op && *what.op >= ncclNumOps && comm->scaled_sums.contains(*what.op)) {
    what.scale = comm->scaled_sums[*what.op];
    what.op = ncclSum;
  }
  if (size_of(what.type) == 0 || (what.op && !can_reduce(what.type, *what.op))) {
    simgpu_refuse((std::string(what.name) + " with this type or operator").c_str());
    return ncclInvalidArgument;
  }
  return communicator_call(what.name, comm, [&](Call& call) {
    submit(call, *comm, stream, plan_transfer(call, *comm, what));
  });
}

int everyone_if_root(ncclComm_t comm, int root) {
  return comm->rank == root ? kEveryone : kNobody;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  if (residence != ncclScalarHostImmediate ||
      (type != ncclFloat16 && type != ncclBfloat16 && type != ncclFloat32)) {
    simgpu_refuse("ncclRedOpCreatePreMulSum with this type or residence");
    return ncclInvalidArgument;
  }
  return communicator_call(__func__, comm, [&](Call&) {
    auto& sums = comm->scaled_sums;
    *op = sums.empty() ? ncclNumOps : static_cast<ncclRedOp_t>(sums.rbegin()->first + 1);
    sums[*op] = value_at(scalar, type);
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return communicator_call(__func__, comm, [&](Call& call) {
    call.require(comm->scaled_sums.erase(op) == 1, "not a live operation");
  });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, {__func__, in, out, count, type, kEveryone, kEveryone, false, op});
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, {__func__, in, out, count, type, kEveryone, kEveryone, true, op});
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream,
               {__func__, in, out, count, type, root, everyone_if_root(comm, root), false, op});
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, {__func__, in, out, count, type});
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, {__func__, in, out, count, type, root, everyone_if_root(comm, root)});
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, {__func__, in, out, count, type, kEveryone, kEveryone, true});
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, stream, {__func__, in, out, count, type, everyone_if_root(comm, root), root});
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return issue(comm, stream, {"ncclSend or ncclRecv", in, nullptr, count, type, peer, kNobody});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return issue(comm, stream, {"ncclSend or ncclRecv", nullptr, out, count, type, kNobody, peer});
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
