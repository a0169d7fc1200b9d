#pragma once

#include <cstring>
#include <string>

#include "lib/base/error.h"
#include "lib/host/share.h"
#include "lib/ranks/comm_stream.h"

namespace offstep::ranks {

enum class Call : std::uint64_t {
  create,
  add_tensors,
  backward,
  norm,
  step,
  save,
  load,
  agree,
  join,
  failed
};

// Bytes that a rank brings to a sync_call().
using Payload = std::string;

template <class Value>
void append(Payload& payload, const Value& value) {
  payload.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class Value>
Value take(std::string_view& payload) {
  if (payload.size() < sizeof(Value)) fail(Fault::ranks, "a rank's message ends early");
  Value value;
  std::memcpy(&value, payload.data(), sizeof value);
  payload.remove_prefix(sizeof value);
  return value;
}

// The ranks that share an optimizer, and the means by which they agree. Every collective call
// begins with sync_call(), whose first message has one size whatever the call. So ranks that make
// different calls get an error, and not a mismatched collective.
class RankGroup {
 public:
  RankGroup() = default;  // this process alone, which has no comm()
  explicit RankGroup(std::unique_ptr<CommStream> comm) : comm_(std::move(comm)) {}

  CommStream& comm() const { return *comm_; }
  int rank() const { return comm_ ? comm_->position().rank : 0; }
  int size() const { return comm_ ? comm_->position().rank_count : 1; }

  // Runs `prepare(Payload&)`, and then shares the payloads. If it throws on any rank, or the calls
  // differ, all ranks throw. Ranks that come with Call::join take part in the others' call.
  template <class Prepare>
  void sync_call(Call call, Prepare prepare);

  // These describe the last sync_call().
  Call call() const { return headers_[leader_].call; }
  int leader() const { return leader_; }  // the first rank that has not joined
  bool has_joined(int rank) const { return headers_[rank].call == Call::join; }
  bool is_unanimous() const { return unanimous_; }
  std::string_view payload_of(int rank) const;
  // For payloads of text: throws, naming the first line that differs.
  void require_same_lines() const;

  // Every rank's values, end to end. For use after a sync_call() that fixed their number.
  std::span<const double> gather(std::span<const double> own);

  // Finds the ranks on this machine, and divides its cores between them.
  CoreShare share_machine();

 private:
  // The message of fixed size that describes a rank's call and its payload.
  struct Header {
    Call call;
    std::uint64_t group_id, bytes, hash;
    bool operator==(const Header&) const = default;
  };

  void exchange(Call call);
  void require_one_call();
  void tell_of_failure(const std::exception& error);

  std::unique_ptr<CommStream> comm_;
  Payload payload_, payloads_;
  std::vector<Header> headers_;
  std::vector<double> values_;
  std::uint64_t id_ = 0;  // tells it from another optimizer's, on the same ranks
  int leader_ = 0;
  bool unanimous_ = true;
};

template <class Prepare>
void RankGroup::sync_call(Call call, Prepare prepare) {
  payload_.clear();
  try {
    prepare(payload_);
  } catch (const std::exception& error) {
    tell_of_failure(error);
    throw;
  }
  exchange(call);
  require_one_call();
}

}  // namespace offstep::ranks
