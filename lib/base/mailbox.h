#pragma once

#include <semaphore.h>

#include <boost/lockfree/queue.hpp>
#include <cstddef>
#include <new>

namespace offstep {

// Hands pointers from any threads to one reader, without a lock. The reader sleeps when idle.
template <class Item>
class Mailbox {
 public:
  // Not std::counting_semaphore, which can lose a wake-up in libstdc++ 11 to 15.
  Mailbox() { sem_init(&count_, 0, 0); }
  ~Mailbox() { sem_destroy(&count_); }
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  // Makes room for this many more items, so that posting them does not allocate.
  void reserve(std::size_t more) { queue_.reserve(more); }

  void post(Item* item) {
    if (!queue_.push(item)) throw std::bad_alloc();
    sem_post(&count_);
  }

  // After the items already posted, take() returns null.
  void close() { sem_post(&count_); }

  Item* take() {
    while (sem_wait(&count_) != 0) {  // interrupted
    }
    return pop();
  }

  // Null when nothing waits.
  Item* try_take() {
    if (sem_trywait(&count_) != 0) return nullptr;
    Item* item = pop();
    if (item == nullptr) close();  // that count was close()'s, and take() must see it
    return item;
  }

 private:
  Item* pop() {
    Item* item = nullptr;
    return queue_.pop(item) ? item : nullptr;
  }

  boost::lockfree::queue<Item*> queue_{0};
  sem_t count_{};
};

}  // namespace offstep
