#include "gpu/backend.h"

#include <dlfcn.h>

#include <bit>
#include <cmath>
#include <utility>

#include "gpu/context.h"
#include "lib/base/error.h"
#include "lib/base/poll.h"

namespace offstep::gpu {
namespace {

using ranks::Collective;

// The copy that the process already has comes first: a communicator works only with its own.
nccl::Calls load_nccl() {
  void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(Fault::ranks, "NCCL cannot be loaded (", dlerror(),
         "). Put libnccl.so.2 on the library path, or supply your own collectives");
  }
  const auto bind = [&]<class Function>(const char* symbol, Function& function) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (function == nullptr) fail(Fault::ranks, "NCCL has no ", symbol, ". Install 2.14 or later");
  };
  nccl::Calls calls{};
  bind("ncclGetErrorString", calls.error_string);
  bind("ncclGetUniqueId", calls.unique_id);
  bind("ncclCommInitRankConfig", calls.init);
  bind("ncclCommCount", calls.count);
  bind("ncclCommUserRank", calls.user_rank);
  bind("ncclCommCuDevice", calls.device);
  bind("ncclCommGetAsyncError", calls.async_error);
  bind("ncclCommFinalize", calls.finalize);
  bind("ncclCommDestroy", calls.destroy);
  bind("ncclCommAbort", calls.abort);
  bind("ncclRedOpCreatePreMulSum", calls.create_scaled_sum);
  bind("ncclRedOpDestroy", calls.destroy_op);
  bind("ncclReduceScatter", calls.reduce_scatter);
  bind("ncclAllGather", calls.all_gather);
  bind("ncclBroadcast", calls.broadcast);
  return calls;
}

void check(const nccl::Calls& calls, nccl::Result result, const char* what) {
  if (result == nccl::kSuccess || result == nccl::kInProgress) return;
  fail(Fault::ranks, "NCCL failed to ", what, ": ", calls.error_string(result),
       ". NCCL_DEBUG=WARN shows more");
}

int type_of(simd::Format format) {
  if (format == simd::Format::fp32) return nccl::kFloat32;
  return format == simd::Format::bf16 ? nccl::kBfloat16 : nccl::kFloat16;
}

// A positive value that is exact in the format. Both CPUs are little-endian, so 16 bits come first.
std::uint32_t bits_in(simd::Format format, double value) {
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  if (format == simd::Format::fp32) return bits;
  if (format == simd::Format::bf16) return bits >> 16;
  if (value < 0x1p-14) return static_cast<std::uint32_t>(std::ldexp(value, 24));  // subnormal
  return (bits >> 13) - ((127 - 15) << 10);
}

// Runs collectives on an NCCL communicator, which is either the caller's or its own.
class Nccl final : public ranks::Collectives {
 public:
  explicit Nccl(const ranks::Setup& setup)
      : calls_(load_nccl()), context_(setup.device), timeout_seconds_(setup.timeout_seconds) {}

  // This rank's last sends may still be on their way. But finalizing can also wait for other ranks
  // to do the same, which they need not.
  ~Nccl() override {
    constexpr double kPatienceSeconds = 5;
    if (!owned_ || comm_ == nullptr) return;
    try {
      timeout_seconds_ = std::min(timeout_seconds_, kPatienceSeconds);
      if (is_idle("close")) {
        complete("close", [&] { return calls_.finalize(comm_); });
        context_.while_current([&] { return calls_.destroy(std::exchange(comm_, nullptr)); });
      }
    } catch (const std::exception&) {  // aborting is all that is left
    }
    abort();
  }

  void borrow(nccl::Comm comm) {
    comm_ = comm;
    int device = 0;
    check(calls_, calls_.count(comm, &position_.rank_count), "describe nccl_comm");
    check(calls_, calls_.user_rank(comm, &position_.rank), "describe nccl_comm");
    check(calls_, calls_.device(comm, &device), "describe nccl_comm");
    if (device != context_.ordinal()) {
      fail(Fault::invalid_argument, "ranks.device is ", context_.ordinal(),
           ", but nccl_comm is on GPU ", device);
    }
  }

  // Non-blocking, because a blocking communicator waits for ever for a rank that never comes.
  void open(const nccl::UniqueId& id, RankPosition position) {
    position_ = position;
    owned_ = true;
    nccl::Config config;
    complete("connect the ranks",
             [&] { return calls_.init(&comm_, position.rank_count, id, position.rank, &config); });
  }

  RankPosition position() const override { return position_; }
  bool applies_scale() const override { return true; }

  void start(const Collective& c) override {
    // Not ncclAvg, whose 1 / rank_count is rounded: in bf16 it is 0.2% off for three ranks.
    int op = nccl::kSum;
    if (c.scale != 1) {
      std::uint32_t scalar = bits_in(c.format, c.scale);
      complete("make a scaled sum", [&] {
        return calls_.create_scaled_sum(&op, &scalar, type_of(c.format), nccl::kScalarHostImmediate,
                                        comm_);
      });
    }
    complete("start a collective", [&] {
      const auto count = static_cast<std::size_t>(c.count);
      switch (c.kind) {
        case Collective::reduce_scatter:
          return calls_.reduce_scatter(c.input, c.output, count, type_of(c.format), op, comm_,
                                       c.stream);
        case Collective::all_gather:
          return calls_.all_gather(c.input, c.output, count, nccl::kUint8, comm_, c.stream);
        case Collective::broadcast: break;
      }
      return calls_.broadcast(c.input, c.output, count, nccl::kUint8, c.root, comm_, c.stream);
    });
    // A collective that has been queued has its own copy. After a failure, abort() frees it.
    if (op != nccl::kSum) check(calls_, calls_.destroy_op(op, comm_), "free a scaled sum");
  }

  bool is_done(const Collective& /*collective*/) override { return is_idle("finish a collective"); }

  bool abort() noexcept override {
    if (comm_ == nullptr) return true;
    try {
      return context_.while_current([&] { return calls_.abort(std::exchange(comm_, nullptr)); }) ==
             nccl::kSuccess;
    } catch (const std::exception&) {
      return false;
    }
  }

 private:
  bool is_idle(const char* what) {
    nccl::Result state = nccl::kSuccess;
    check(calls_, calls_.async_error(comm_, &state), what);
    check(calls_, state, what);
    return state == nccl::kSuccess;
  }

  // A non-blocking communicator has not yet queued its work when a call returns.
  template <class Call>
  void complete(const char* what, Call call) {
    check(calls_, context_.while_current(call), what);
    if (!poll(timeout_seconds_, [&] { return is_idle(what); })) {
      fail(Fault::ranks, "NCCL failed to ", what, " within ", timeout_seconds_,
           " s: another rank is dead or late");
    }
  }

  nccl::Calls calls_;
  Context context_;
  double timeout_seconds_;
  nccl::Comm comm_ = nullptr;
  bool owned_ = false;
  RankPosition position_;
};

}  // namespace

nccl::UniqueId make_nccl_id() {
  const nccl::Calls calls = load_nccl();
  nccl::UniqueId id{};
  check(calls, calls.unique_id(&id), "make an id");
  return id;
}

std::unique_ptr<ranks::Collectives> borrow_nccl(nccl::Comm comm, const ranks::Setup& setup) {
  auto collectives = std::make_unique<Nccl>(setup);
  collectives->borrow(comm);
  return collectives;
}

std::unique_ptr<ranks::Collectives> open_nccl(const nccl::UniqueId& id, RankPosition position,
                                              const ranks::Setup& setup) {
  auto collectives = std::make_unique<Nccl>(setup);
  collectives->open(id, position);
  return collectives;
}

}  // namespace offstep::gpu
