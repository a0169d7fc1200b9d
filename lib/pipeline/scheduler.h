#pragma once

#include <mutex>
#include <vector>

#include "lib/pipeline/progress.h"

namespace offstep {

// Decides when a bucket that has reached the host goes to the workers, and when back up. Most go at
// once. Those of tensors that are stepped in backward arrive in the opposite order to that in which
// forward needs them. So while the host is behind, they wait here, and the latest go first: the
// backlog that is left when backward ends can then hide behind forward.
//
// Such a tensor's update also waits at its Gate until its scale is known. No bucket waits for
// anything but earlier tensors, and other buckets of its own.
class Scheduler {
 public:
  Scheduler(host::Pool& pool, Progress& progress) : pool_(pool), progress_(progress) {}

  // For the caller's thread. Between the two calls on a step, admit() comes before each launch.
  void reserve(std::size_t more_buckets);
  void begin_step(std::optional<RunningClip> clip);
  void admit(Tensor& tensor);
  // Once every tensor has been measured: whether running clipping left some of them unstepped.
  bool has_halted();

  // For the pipeline's threads. A bucket lands and is worked, perhaps twice, or else is dropped.
  void landed(Bucket& bucket);
  void worked(Bucket& bucket);
  void uploaded(const Bucket& bucket);
  void drop(Bucket& bucket);
  // Whether a device's gradients are waiting for landing slots, and so holding up backward.
  void note_shortage(bool is_short);

 private:
  using Lock = std::unique_lock<std::mutex>;
  // One NUMA node's buckets: a heap of those that may be worked on, and the few that the pool has.
  struct Node {
    std::vector<Bucket*> ready, working;
  };

  void note_norm(Tensor& tensor, double norm);
  void judge_arrivals();
  bool judge(Tensor& tensor);
  bool settle_down_to(std::size_t open_advances);
  void open(Tensor& tensor, std::optional<double> scale);
  void move(Tensor& tensor, Gate::Stage stage);
  void place(Bucket& bucket);
  void dispatch(Tensor* measured);
  void send_uploads(Lock& lock);
  bool is_held_back(const Bucket& upload) const;
  void submit(Bucket& bucket);

  host::Pool& pool_;
  Progress& progress_;
  std::mutex mutex_;
  std::vector<Node> nodes_;
  std::vector<Bucket*> uploads_;  // a heap
  std::size_t uploading_ = 0;
  int shortages_ = 0;
  const Tensor* latest_ = nullptr;  // to be admitted
  std::int64_t sequence_ = 0;
  bool abandoned_ = false;

  std::optional<RunningClip> clip_;
  std::vector<Tensor*> arrivals_;  // of the open step
  std::size_t judged_ = 0;
  std::vector<Tensor*> advanced_;  // judged before they were measured, and not yet settled
  bool settles_all_ = false;
};

}  // namespace offstep
