#include "lib/ranks/rank_group.h"

#include <algorithm>
#include <random>
#include <sstream>

#include "lib/host/topology.h"

namespace offstep::ranks {
namespace {

constexpr std::array kActivities = {"creating its optimizer",
                                    "adding tensors",
                                    "running backward",
                                    "taking the norm",
                                    "stepping",
                                    "saving",
                                    "loading",
                                    "comparing its state with the others'",
                                    "out of batches"};

std::uint64_t hash_of(const Payload& payload) {
  std::uint64_t hash = 0;
  for (std::size_t at = 0; at < payload.size(); at += sizeof hash) {
    std::uint64_t word = 0;
    std::memcpy(&word, &payload[at], std::min(sizeof word, payload.size() - at));
    hash = simd::chain(hash, word);
  }
  return hash;
}

template <class Value>
std::byte* bytes_of(Value* values) {
  return reinterpret_cast<std::byte*>(values);
}

}  // namespace

// The payloads themselves travel only if they differ.
void RankGroup::exchange(Call call) {
  const Header own{call, id_, payload_.size(), hash_of(payload_)};
  headers_.assign(size(), own);
  if (comm_) comm_->gather(std::as_bytes(std::span(&own, 1)), bytes_of(headers_.data()));
  unanimous_ = std::ranges::count(headers_, own) == size();
  if (unanimous_) return;
  const auto is_foreign = [](const Header& header) {
    return header.call > Call::failed || header.bytes > std::uint64_t{1} << 32;
  };
  if (std::ranges::any_of(headers_, is_foreign)) {
    comm_->or_abandon([] {
      fail(Fault::ranks,
           "a rank's collective met one that is not offstep's. All ranks must call the optimizer "
           "at the same point among their own collectives");
    });
  }
  payload_.resize(std::ranges::max(headers_, {}, &Header::bytes).bytes);
  payloads_.resize(payload_.size() * size());
  comm_->gather(std::as_bytes(std::span(payload_)), bytes_of(payloads_.data()));
}

std::string_view RankGroup::payload_of(int rank) const {
  if (unanimous_) return payload_;
  return std::string_view(payloads_).substr(rank * payload_.size(), headers_[rank].bytes);
}

void RankGroup::tell_of_failure(const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  payload_.clear();
  append(payload_, known != nullptr ? known->fault() : Fault::system);
  payload_ += error.what();
  try {
    exchange(Call::failed);
  } catch (const Error&) {  // the others cannot be told, and this rank's own error says more
  }
}

void RankGroup::require_one_call() {
  for (int rank = 0; rank < size(); ++rank) {
    if (headers_[rank].call != Call::failed) continue;
    std::string_view payload = payload_of(rank);
    const auto fault = take<Fault>(payload);
    fail(fault, "rank ", rank, " failed: ", payload);
  }
  for (int rank = 1; rank < size(); ++rank) {
    if (headers_[rank].group_id == headers_[0].group_id) continue;
    fail(Fault::invalid_state, "ranks 0 and ", rank,
         " are each in a call of another optimizer. All "
         "ranks must use their optimizers in the same order, in backward too");
  }
  leader_ = size() - 1;
  for (int rank = size() - 1; rank >= 0; --rank) {
    if (!has_joined(rank)) leader_ = rank;
  }
  const auto trains = [](Call call) { return call >= Call::backward && call <= Call::step; };
  for (int rank = 0; rank < size(); ++rank) {
    const Call other = headers_[rank].call;
    if (other == call() || (other == Call::join && trains(call()))) continue;
    fail(Fault::invalid_state, "rank ", leader_, " is ", kActivities.at(static_cast<int>(call())),
         ", but rank ", rank, " is ", kActivities.at(static_cast<int>(other)),
         ". All ranks must make the same calls in the same order",
         trains(call()) && trains(other) ? "; with uneven numbers of batches, use Join" : "");
  }
}

void RankGroup::require_same_lines() const {
  for (int rank = 1; rank < size() && !unanimous_; ++rank) {
    std::istringstream first{std::string(payload_of(0))};
    std::istringstream other{std::string(payload_of(rank))};
    while (first || other) {
      std::string expected;
      std::string found;
      std::getline(first, expected);
      std::getline(other, found);
      if (expected == found) continue;
      fail(Fault::invalid_argument, "the ranks disagree: rank 0 has ",
           expected.empty() ? "nothing more" : expected, ", where rank ", rank, " has ",
           found.empty() ? "nothing more" : found);
    }
  }
}

std::span<const double> RankGroup::gather(std::span<const double> own) {
  values_.resize(own.size() * size());
  comm_->gather(std::as_bytes(own), bytes_of(values_.data()));
  return values_;
}

CoreShare RankGroup::share_machine() {
  sync_call(Call::create, [&](Payload& payload) { append(payload, std::random_device()()); });
  std::string_view drawn = payload_of(0);
  id_ = take<std::random_device::result_type>(drawn);

  const std::uint64_t machine = host::machine_id();
  sync_call(Call::create, [&](Payload& payload) {
    append(payload, rank());
    append(payload, machine);
    const host::CoreClaim claim = host::Topology().claim(comm_->numa_node());
    for (const int core : claim.allowed) {
      append(payload, core);
      append(payload, std::ranges::count(claim.near, core) > 0);
    }
  });

  std::vector<host::CoreClaim> claims;
  std::size_t own = 0;
  for (int other = 0; other < size(); ++other) {
    std::string_view payload = payload_of(other);
    if (const int claimed = take<int>(payload); claimed != other) {
      fail(Fault::invalid_argument, "rank ", other,
           " of the collectives has ranks.rank = ", claimed);
    }
    if (take<std::uint64_t>(payload) != machine) continue;
    if (other == rank()) own = claims.size();
    host::CoreClaim& claim = claims.emplace_back();
    while (!payload.empty()) {
      claim.allowed.push_back(take<int>(payload));
      if (take<bool>(payload)) claim.near.push_back(claim.allowed.back());
    }
  }
  return host::deal_cores(claims, own);
}

}  // namespace offstep::ranks
