#include "lib/pipeline/pipeline.h"

#include <algorithm>
#include <cstdlib>

#include "lib/base/thread.h"
#include "lib/pipeline/slowdown.h"
#include "lib/pipeline/work.h"

namespace offstep {
namespace {

simd::Target target_from_environment() {
  try {
    return simd::choose_target(or_empty(std::getenv("OFFSTEP_SIMD")));
  } catch (const std::invalid_argument& error) {
    fail(Fault::invalid_argument, "OFFSTEP_SIMD: ", error.what());
  }
}

host::Topology own_part_of_machine(const Options& options) {
  host::Topology topology;
  const auto share = options.share ? options.share : host::share_from_launcher(topology);
  if (share) topology.keep_only(*share);
  return topology;
}

}  // namespace

Pipeline::Pipeline(const Options& options, device::Opener open_device)
    : options_(options),
      open_device_(std::move(open_device)),
      target_(target_from_environment()),
      topology_(own_part_of_machine(options)),
      pool_(topology_, options.threads) {
  if (options.measure_waits) progress_.meter().start(*this);
  if (pool_.thread_count() == pool_.wanted_thread_count()) return;
  options_.warn(text("there is room for only ", pool_.thread_count(), " of ",
                     pool_.wanted_thread_count(),
                     " worker threads, so steps give the same result more slowly. Check ",
                     kThreadLimits, ", or ask for fewer threads"));
}

void Pipeline::begin_pass(Tensor& tensor, void* caller_stream) {
  if (tensor.writes_paged()) {
    if (auto successor = tensor.spec.paged->successor()) tensor.spec.paged = std::move(successor);
    const bool follows_stream = tensor.pass.gradient != nullptr;  // as its download does
    tensor.spec.paged->begin_write(tensor.spec.device,
                                   follows_stream ? std::optional(caller_stream) : std::nullopt);
  }
  progress_.begin_pass(tensor);
}

void Pipeline::launch(Tensor& tensor, void* caller_stream) {
  begin_pass(tensor, caller_stream);
  submit(tensor.pieces, caller_stream);
}

void Pipeline::launch_scheduled(Tensor& tensor, void* caller_stream) {
  begin_pass(tensor, caller_stream);
  scheduler_.admit(tensor);
  submit(tensor.pieces, caller_stream, true);
}

void Pipeline::launch(std::span<Tensor* const> tensors) {
  schedule_.clear();
  for (Tensor* tensor : tensors) {
    begin_pass(*tensor, caller_streams_.at(tensor->spec.device));
    schedule_.insert(schedule_.end(), tensor->pieces.begin(), tensor->pieces.end());
  }
  submit(schedule_, std::nullopt);
}

void Pipeline::launch(PieceSet& piece_set, void* caller_stream) {
  progress_.begin_piece_set(piece_set);
  submit(piece_set.pieces, caller_stream);
}

std::size_t bucket_length(std::span<const Piece> pieces, std::int64_t bucket_bytes) {
  const Piece& first = pieces.front();
  std::size_t length = 0;
  for (const Piece& piece : pieces) {
    bucket_bytes -= piece.bytes();
    const bool fits =
        bucket_bytes >= 0 && piece.node == first.node && piece.tensor->queue == first.tensor->queue;
    const PassPlan& pass = first.tensor->pass;
    const bool is_alike = piece.tensor->pass.work == pass.work &&
                          !piece.tensor->spec.paged == !first.tensor->spec.paged;
    const bool belongs = piece.tensor == first.tensor || (is_alike && !pass.staged);
    if (length > 0 && !(fits && belongs)) break;
    ++length;
  }
  return length;
}

// Packs the pieces into buckets and starts them. Without a stream, each device's own is used.
void Pipeline::submit(std::span<const Piece> pieces, std::optional<void*> caller_stream,
                      bool is_scheduled) {
  while (!pieces.empty()) {
    const Tensor& first = *pieces.front().tensor;
    DeviceQueue& queue = *first.queue;
    Bucket& bucket = *queue.buckets[queue.next++ % queue.buckets.size()];
    // The bucket may still be carrying the pieces of an earlier pass.
    progress_.acquire(bucket);
    const std::int64_t limit =
        first.pass.staged ? queue.copy_engine->staging().slot_bytes : options_.bucket_bytes;
    bucket.work = first.pass.work;
    bucket.is_scheduled = is_scheduled;
    bucket.turn = first.turn;
    bucket.pieces = pieces.first(bucket_length(pieces, limit));
    pieces = pieces.subspan(bucket.pieces.size());
    if (queue.copy_engine) {
      queue.copy_engine->send_down(
          bucket, caller_stream ? *caller_stream : caller_streams_.at(first.spec.device));
    } else {
      scheduler_.landed(bucket);
    }
  }
}

CopyEngine* Bucket::copy_engine() const {
  return tensor().queue->copy_engine.get();
}

void Bucket::run(std::int64_t task) noexcept {
  if (task > 0) return work_on(pipeline->target(), pieces[task], work, staged(pieces[task]));
  stage_start = now_seconds();
  if (work == Work::update && pipeline->measures_waits()) {
    slowdown = update_and_measure_slowdown(pipeline->target(), pieces[0], staging);
  } else {
    work_on(pipeline->target(), pieces[0], work, staging);
  }
}

void Bucket::finish() noexcept {
  pipeline->progress().worked(*this);
  pipeline->scheduler().worked(*this);
}

void Pipeline::mark_streams() {
  for (const auto& [device, queue] : queues_) {
    if (queue.copy_engine) queue.copy_engine->mark_caller_stream();
  }
}

bool Pipeline::have_streams_reached_marks() {
  return std::ranges::all_of(queues_, [](const auto& entry) {
    return !entry.second.copy_engine || entry.second.copy_engine->has_reached_mark();
  });
}

const char* Pipeline::bound(const device::WaitMeter::Totals& waits) {
  const auto holdup = waits.longest();
  if (!holdup) return "none";
  if (*holdup == device::Holdup::link) return "link";
  if (*holdup == device::Holdup::collectives) return "collectives";
  // More cores would help only workers that run nearly as fast as they do on data in the cache.
  constexpr double kMostSlowdownOfCores = 1.4;
  return progress_.slowdown() > kMostSlowdownOfCores ? "host_memory" : "cores";
}

void Pipeline::require_streams() {
  for (const auto& [device, queue] : queues_) {
    if (queue.copy_engine) queue.copy_engine->require_stream(caller_streams_.at(device));
  }
}

void Pipeline::require_on_device(const TensorSpec& tensor, const std::byte* memory,
                                 std::int64_t bytes, const char* what) {
  if (tensor.device == kHost || bytes == 0) return;
  if (const char* fault = queues_.at(tensor.device).copy_engine->device().fault_in(memory, bytes)) {
    fail(Fault::invalid_argument, "the ", what, " pointer of ", tensor.name, " should be on GPU ",
         tensor.device, ", but ", fault);
  }
}

void Pipeline::require_weights(const TensorSpec& tensor, const std::byte* weights) {
  if (tensor.paged) return;  // its pager has checked them
  require_on_device(tensor, weights, tensor.caller_bytes(), "weights");
  if (tensor.device == kHost && tensor.caller_bytes() > 0 &&
      !host::is_readable(weights, tensor.caller_bytes())) {
    fail(Fault::invalid_argument, "the weights of ", tensor.name,
         " are not all in host memory. If they are on a GPU, set the tensor's device");
  }
}

}  // namespace offstep
