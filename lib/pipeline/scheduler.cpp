#include "lib/pipeline/scheduler.h"

#include <algorithm>
#include <tuple>

#include "lib/pipeline/pipeline.h"
#include "lib/plan/hyperparameters.h"

namespace offstep {
namespace {

using Stage = Gate::Stage;

// Enough buckets to keep a stream, or a node's threads, busy. More could not be overtaken.
constexpr std::size_t kUploadWindow = 8;
std::size_t work_window(int threads) {
  return std::max(4, threads / 4);
}
// A scale depends on all but this many earlier tensors, however soon those were measured. So it
// does not depend on timing.
constexpr std::size_t kMostOpenAdvances = 3;

bool is_worked_later(const Bucket* a, const Bucket* b) {
  const auto key = [](const Bucket* bucket) {
    const int turn = bucket->urgency == Urgency::by_turn ? bucket->turn : 0;
    return std::tuple(bucket->urgency, turn, bucket->sequence);
  };
  return key(a) > key(b);
}

bool is_sent_later(const Bucket* a, const Bucket* b) {
  return std::pair(a->turn, a->sequence) > std::pair(b->turn, b->sequence);
}

template <class Order>
void push(std::vector<Bucket*>& heap, Bucket& bucket, Order order) {
  heap.push_back(&bucket);
  std::ranges::push_heap(heap, order);
}

template <class Order>
Bucket& pop(std::vector<Bucket*>& heap, Order order) {
  std::ranges::pop_heap(heap, order);
  Bucket& first = *heap.back();
  heap.pop_back();
  return first;
}

NormPart part_of(const Tensor& tensor) {
  const double scale = tensor.gradient_scale();
  return {scale * scale * tensor.own_squares(), tensor.pass.share};
}

void release_staging(Bucket& bucket) {
  if (CopyEngine* copy_engine = bucket.copy_engine()) copy_engine->release_staging(bucket);
}

}  // namespace

void Scheduler::reserve(std::size_t more_buckets) {
  const Lock lock(mutex_);
  const std::size_t count = uploads_.capacity() + more_buckets;
  nodes_.resize(pool_.node_count());
  for (Node& node : nodes_) {
    node.ready.reserve(count);
    node.working.reserve(work_window(pool_.thread_count()));
  }
  arrivals_.reserve(count);  // each has at least one bucket
  advanced_.reserve(kMostOpenAdvances + 1);
  uploads_.reserve(count);
}

void Scheduler::begin_step(std::optional<RunningClip> clip) {
  const Lock lock(mutex_);
  clip_ = clip;
  arrivals_.clear();
  advanced_.clear();
  judged_ = 0;
}

bool Scheduler::has_halted() {
  const Lock lock(mutex_);
  return clip_ && clip_->has_halted();
}

void Scheduler::admit(Tensor& tensor) {
  if (tensor.pieces.empty()) return;
  const Lock lock(mutex_);
  const PassPlan& pass = tensor.pass;
  Gate& gate = tensor.gate = {.unmeasured = pass.measure ? tensor.pieces.size() : 0};
  gate.is_measured = !pass.measure && pass.norm == nullptr;
  if (pass.first_work && !pass.adds) {
    gate.stage = Stage::measuring;
  } else if (!clip_) {
    gate.stage = Stage::updating;
  }
  latest_ = &tensor;
  if (clip_) arrivals_.push_back(&tensor);
  // The caller's thread can read a norm that is in host memory.
  if (pass.norm != nullptr && tensor.spec.device == kHost) note_norm(tensor, *pass.norm);
  dispatch(gate.is_measured ? &tensor : nullptr);
}

void Scheduler::note_norm(Tensor& tensor, double norm) {
  tensor.gate.norm = std::abs(norm);
  if (tensor.pass.measure) return;  // it is the norm of only one term of the sum
  std::ranges::fill(tensor.block_squares, 0);
  tensor.block_squares.front() = norm * norm;
  tensor.gate.is_measured = true;
}

void Scheduler::landed(Bucket& bucket) {
  if (!bucket.is_scheduled) return submit(bucket);
  const Lock lock(mutex_);
  Tensor& tensor = bucket.tensor();
  const bool brings_norm = bucket.brings_norm();
  if (brings_norm) note_norm(tensor, *tensor.landed_norm);
  bucket.sequence = ++sequence_;
  bucket.has_first_work = true;
  Tensor* measured = brings_norm && tensor.gate.is_measured ? &tensor : nullptr;
  place(bucket);
  if (abandoned_) move(tensor, tensor.gate.stage);
  dispatch(measured);
}

void Scheduler::worked(Bucket& bucket) {
  release_staging(bucket);
  CopyEngine* copy_engine = bucket.copy_engine();
  const bool goes_up = bucket.goes_up();
  if (!bucket.is_scheduled)
    return goes_up ? copy_engine->send_up(bucket) : progress_.finished(bucket);

  Lock lock(mutex_);
  std::erase(nodes_[bucket.node()].working, &bucket);
  Tensor& tensor = bucket.tensor();
  Gate& gate = tensor.gate;
  const bool measured = gate.unmeasured > 0 && (gate.unmeasured -= bucket.pieces.size()) == 0;
  gate.is_measured = gate.is_measured || measured;
  const bool is_over = bucket.work == Work::update && !goes_up;
  if (goes_up) {
    push(uploads_, bucket, is_sent_later);
  } else if (!is_over) {
    bucket.has_first_work = false;
    place(bucket);
    if (abandoned_) move(tensor, gate.stage);
    if (measured && !clip_ && !abandoned_) open(tensor, 1);
  }
  dispatch(measured ? &tensor : nullptr);
  send_uploads(lock);
  if (is_over) progress_.finished(bucket);
}

void Scheduler::uploaded(const Bucket& bucket) {
  if (!bucket.is_scheduled) return;
  Lock lock(mutex_);
  --uploading_;
  send_uploads(lock);
}

void Scheduler::note_shortage(bool is_short) {
  Lock lock(mutex_);
  shortages_ += is_short ? 1 : -1;
  send_uploads(lock);
}

// The tensor of this bucket will never be measured, so those that wait for a scale end as well.
void Scheduler::drop(Bucket& bucket) {
  if (bucket.is_scheduled) {
    const Lock lock(mutex_);
    abandoned_ = true;
    for (Tensor* tensor : arrivals_) move(*tensor, tensor->gate.stage);
    move(bucket.tensor(), bucket.tensor().gate.stage);
  }
  release_staging(bucket);
  progress_.dropped(bucket);
}

void Scheduler::judge_arrivals() {
  while (!abandoned_ && judged_ < arrivals_.size() && judge(*arrivals_[judged_])) ++judged_;
}

// Opens the tensor's gate, unless that has to wait for a measurement.
bool Scheduler::judge(Tensor& tensor) {
  Gate& gate = tensor.gate;
  if (!clip_ || !settle_down_to(kMostOpenAdvances)) return false;
  if (tensor.pass.adds) {
    if (!gate.norm) return false;
    gate.advance = clip_->advance_for(tensor.pass.sum_norm + *gate.norm);
    if (gate.advance) {
      advanced_.push_back(&tensor);
      open(tensor, gate.advance->scale);
      return true;
    }
    tensor.pass.adds = false;  // its sum is added up and measured first, in a trip of its own
    move(tensor, Stage::measuring);
  }
  if (!gate.is_measured) return false;
  const NormPart part = part_of(tensor);
  settles_all_ = settles_all_ || clip_->could_reach_cap(part);
  if (settles_all_ && !settle_down_to(0)) return false;
  settles_all_ = false;
  open(tensor, clip_->scale_for(part));
  return true;
}

bool Scheduler::settle_down_to(std::size_t open_advances) {
  for (; advanced_.size() > open_advances; advanced_.erase(advanced_.begin())) {
    const Tensor& oldest = *advanced_.front();
    if (!oldest.gate.is_measured || !clip_ || !oldest.gate.advance) return false;
    clip_->settle(*oldest.gate.advance, part_of(oldest));
  }
  return true;
}

void Scheduler::open(Tensor& tensor, std::optional<double> scale) {
  PassPlan& pass = tensor.pass;
  if (scale && *scale != 1)
    pass.scalars = step_scalars(pass.group, tensor.steps + 1, *scale * tensor.gradient_scale());
  if (tensor.due && scale) tensor.due->scale *= *scale;
  if (!scale) tensor.due.reset();
  if (tensor.gate.stage == Stage::measuring) pass.measure = false;
  move(tensor, scale ? Stage::updating : Stage::halted);
}

void Scheduler::move(Tensor& tensor, Stage stage) {
  tensor.gate.stage = stage;
  for (Bucket* next = std::exchange(tensor.gate.parked, nullptr); next != nullptr;)
    place(*std::exchange(next, next->next_parked));
}

void Scheduler::place(Bucket& bucket) {
  Tensor& tensor = bucket.tensor();
  Gate& gate = tensor.gate;
  if (gate.stage == Stage::updating) {
    bucket.work = Work::update;
    // Later scales wait for this tensor's norm, or backward for its gradient's memory.
    const bool is_awaited = gate.advance || !tensor.precision.streamed || tensor.spec.external;
    bucket.urgency = is_awaited ? Urgency::on_arrival : Urgency::by_turn;
  } else if (abandoned_ || gate.stage == Stage::halted) {
    release_staging(bucket);
    bucket.work = Work::measure;
    return abandoned_ ? progress_.dropped(bucket) : progress_.finished(bucket);
  } else if (gate.stage == Stage::measuring && bucket.has_first_work) {
    bucket.work = tensor.pass.first_work.value_or(Work::measure);
    bucket.urgency = Urgency::at_once;
  } else {
    bucket.next_parked = std::exchange(gate.parked, &bucket);
    return;
  }
  push(nodes_[bucket.node()].ready, bucket, is_worked_later);
}

// A copy up takes memory bandwidth from the workers, so it yields to weights that forward needs
// sooner. It frees no slot, so it also yields to a backward that waits for one, unless its tensor
// may be the last of that backward, and so the first of forward.
bool Scheduler::is_held_back(const Bucket& upload) const {
  if (shortages_ > 0 && &upload.tensor() != latest_) return true;
  return std::ranges::any_of(nodes_, [&](const Node& node) {
    return std::ranges::any_of(node.working,
                               [&](const Bucket* other) { return other->turn < upload.turn; });
  });
}

// Starts whatever work can now start.
void Scheduler::dispatch(Tensor* measured) {
  judge_arrivals();
  if (measured != nullptr) progress_.measured(*measured);
  for (int at = 0; at < std::ssize(nodes_); ++at) {
    Node& node = nodes_[at];
    while (!node.ready.empty() && node.working.size() < work_window(pool_.threads_on(at)))
      submit(*node.working.emplace_back(&pop(node.ready, is_worked_later)));
  }
}

// Gives up the lock. Only a worker, or a thread whose own bucket is still in flight, may call this:
// any other could still be inside another device's copy engine when the pipeline is destroyed.
void Scheduler::send_uploads(Lock& lock) {
  while (!uploads_.empty() && uploading_ < kUploadWindow && !is_held_back(*uploads_.front())) {
    Bucket& bucket = pop(uploads_, is_sent_later);
    ++uploading_;
    lock.unlock();  // the driver may block
    bucket.copy_engine()->send_up(bucket);
    lock.lock();
  }
  lock.unlock();
}

void Scheduler::submit(Bucket& bucket) {
  progress_.working();
  pool_.submit(bucket.node(), bucket);
}

}  // namespace offstep
