#include "lib/host/headroom.h"

namespace offstep::host {

Headroom::Headroom() {
  sem_init(&released_, 0, 0);
  const auto wait = [](void* released) -> void* {
    while (sem_wait(static_cast<sem_t*>(released)) != 0) {  // interrupted
    }
    return nullptr;
  };
  const BlockSignals inherited;
  while (memory_.is_held() && thread_count_ < threads_.size() &&
         pthread_create(&threads_[thread_count_], nullptr, wait, &released_) == 0) {
    ++thread_count_;
  }
}

Headroom::~Headroom() {
  for (std::size_t at = 0; at < thread_count_; ++at) sem_post(&released_);
  for (std::size_t at = 0; at < thread_count_; ++at) pthread_join(threads_[at], nullptr);
  sem_destroy(&released_);
}

}  // namespace offstep::host
