// A connection between every two ranks of a communicator, which are processes on this machine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace simgpu {

struct Message {
  int peer;
  std::uint64_t signature;  // of the call that it is part of; the two ends must agree on it
  std::span<std::byte> bytes;
};

class Mesh {
 public:
  enum class Outcome { kDone, kGaveUp, kMismatch };

  Mesh(std::string name, int size, int rank, std::function<bool()> gives_up);
  ~Mesh();
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;

  // Waits for every rank. False if it gave up.
  bool connect_all();

  // Sends and receives at once, so that no order of calls can deadlock. As with NCCL between the
  // GPUs of one machine, a peer that has died is waited for until this rank gives up.
  Outcome exchange(const std::vector<Message>& sends, const std::vector<Message>& receives);

 private:
  bool dial(int peer);
  bool answer(int listener);

  std::string name_;
  int size_, rank_;
  std::function<bool()> gives_up_;
  std::vector<int> to_, from_;  // sockets, by peer; they differ only for this rank itself
};

}  // namespace simgpu
