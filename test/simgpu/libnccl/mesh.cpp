#include "test/simgpu/libnccl/mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <deque>
#include <utility>

namespace simgpu {
namespace {

constexpr int kPollMilliseconds = 10;

int new_socket() {
  return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
}

// In Linux's abstract namespace, so that a killed rank leaves nothing behind.
template <class Use>
bool at_address(const std::string& name, int rank, int socket, Use use) {
  sockaddr_un address{AF_UNIX, {}};
  (name + '-' + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return use(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

// One direction of one connection: the messages that it has left, each after its header.
class Lane {
 public:
  Lane(int socket, bool sends) : socket_(socket), sends_(sends) {}

  void add(const Message& message) { messages_.push_back(&message); }
  bool is_done() const { return messages_.empty(); }
  pollfd wish() const {
    return {is_done() || is_dead_ ? -1 : socket_, static_cast<short>(sends_ ? POLLOUT : POLLIN), 0};
  }

  // Moves what the socket allows. False if the peer is in another call.
  bool advance() {
    const Message& message = *messages_.front();
    const Header own = {message.signature, message.bytes.size()};
    if (sends_) header_ = own;
    const std::span<std::byte> header = std::as_writable_bytes(std::span(header_));
    const std::span<std::byte> rest = moved_ < header.size()
                                          ? header.subspan(moved_)
                                          : message.bytes.subspan(moved_ - header.size());
    const ssize_t count = sends_
                              ? send(socket_, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                              : recv(socket_, rest.data(), rest.size(), MSG_DONTWAIT);
    if (count <= 0) {
      is_dead_ = count == 0 || (errno != EAGAIN && errno != EINTR);
      return true;
    }
    moved_ += count;
    if (moved_ >= header.size() && header_ != own) return false;
    if (moved_ == header.size() + message.bytes.size()) {
      messages_.pop_front();
      moved_ = 0;
    }
    return true;
  }

 private:
  using Header = std::array<std::uint64_t, 2>;

  int socket_;
  bool sends_, is_dead_ = false;
  std::deque<const Message*> messages_;
  Header header_ = {};
  std::size_t moved_ = 0;
};

}  // namespace

Mesh::Mesh(std::string name, int size, int rank, std::function<bool()> gives_up)
    : name_(std::move(name)),
      size_(size),
      rank_(rank),
      gives_up_(std::move(gives_up)),
      to_(size, -1),
      from_(size, -1) {}

Mesh::~Mesh() {
  for (const int socket : to_) close(socket);
  close(from_[rank_]);
}

bool Mesh::dial(int peer) {
  to_[peer] = from_[peer] = new_socket();
  while (!at_address(name_, peer, to_[peer], connect)) {
    if (gives_up_()) return false;
    poll(nullptr, 0, kPollMilliseconds);
  }
  return send(to_[peer], &rank_, sizeof rank_, MSG_NOSIGNAL) == sizeof rank_;
}

bool Mesh::answer(int listener) {
  for (pollfd wish{listener, POLLIN, 0}; poll(&wish, 1, kPollMilliseconds) <= 0;) {
    if (gives_up_()) return false;
  }
  const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
  int peer = 0;
  if (recv(socket, &peer, sizeof peer, MSG_WAITALL) != sizeof peer || peer >= size_) {
    close(socket);
    return false;
  }
  to_[peer] = from_[peer] = socket;
  return true;
}

bool Mesh::connect_all() {
  std::array<int, 2> loop{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, loop.data()) != 0) return false;
  to_[rank_] = loop[0];
  from_[rank_] = loop[1];
  const int listener = new_socket();
  bool connected = at_address(name_, rank_, listener, bind) && listen(listener, size_) == 0;
  for (int peer = 0; connected && peer < size_; ++peer) {
    if (peer != rank_) connected = peer < rank_ ? dial(peer) : answer(listener);
  }
  close(listener);
  return connected;
}

Mesh::Outcome Mesh::exchange(const std::vector<Message>& sends,
                             const std::vector<Message>& receives) {
  std::vector<Lane> lanes;
  for (const int socket : to_) lanes.emplace_back(socket, true);
  for (const int socket : from_) lanes.emplace_back(socket, false);
  for (const Message& message : sends) lanes[message.peer].add(message);
  for (const Message& message : receives) lanes[size_ + message.peer].add(message);

  std::vector<pollfd> wishes(lanes.size());
  while (true) {
    bool done = true;
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      wishes[i] = lanes[i].wish();
      done &= lanes[i].is_done();
    }
    if (done) return Outcome::kDone;
    if (gives_up_()) return Outcome::kGaveUp;
    poll(wishes.data(), wishes.size(), kPollMilliseconds);
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      if (wishes[i].revents != 0 && !lanes[i].advance()) return Outcome::kMismatch;
    }
  }
}

}  // namespace simgpu
