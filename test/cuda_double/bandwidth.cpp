#include "test/cuda_double/bandwidth.h"

#include <algorithm>
#include <limits>

namespace cuda_double {

std::map<int, double> SharedBandwidth::rates_of_busy_flows() const {
  std::multimap<double, int> by_limit;
  for (const auto& [id, flow] : flows_) {
    if (flow.moved < flow.queued) by_limit.emplace(flow.most_bytes_per_second, id);
  }
  std::map<int, double> rates;
  double left = bytes_per_second_;
  for (const auto& [limit, id] : by_limit) {
    const double rate = std::min(limit, left / static_cast<double>(by_limit.size() - rates.size()));
    rates[id] = rate;
    left -= rate;
  }
  return rates;
}

void SharedBandwidth::advance_to(double time) {
  while (now_ < time) {
    // The rates hold until a flow runs dry.
    const std::map<int, double> rates = rates_of_busy_flows();
    const auto dry_at = [&](int id) {
      return now_ + (flows_[id].queued - flows_[id].moved) / rates.at(id);
    };
    double until = time;
    for (const auto& [id, rate] : rates) until = std::min(until, dry_at(id));
    for (const auto& [id, rate] : rates) {
      Flow& flow = flows_[id];
      flow.moved = dry_at(id) <= until ? flow.queued : flow.moved + rate * (until - now_);
    }
    now_ = until;
  }
}

double SharedBandwidth::queue(int flow, double most_bytes_per_second, double bytes, double now) {
  advance_to(now);
  flows_[flow].most_bytes_per_second = most_bytes_per_second;
  return flows_[flow].queued += bytes;
}

double SharedBandwidth::reached_at(int flow, double position) const {
  SharedBandwidth future = *this;
  Flow& own = future.flows_.at(flow);
  own.queued = position;  // what is behind it in its own flow cannot delay it
  while (own.moved < own.queued) {
    double next = std::numeric_limits<double>::infinity();
    for (const auto& [id, rate] : future.rates_of_busy_flows()) {
      const Flow& busy = future.flows_[id];
      next = std::min(next, future.now_ + (busy.queued - busy.moved) / rate);
    }
    // Rounding can leave a flow less than the clock can tell.
    future.advance_to(std::max(next, future.now_ + 1e-9));
  }
  return future.now_;
}

std::size_t RecentPasses::traffic_of(std::span<const Access> pass) {
  std::size_t traffic = 0;
  std::vector<Access> missed;
  for (const Access& access : pass) {
    bool is_cached = false, is_dirty = false;
    for (const auto& earlier : passes_) {
      for (const Access& held : earlier) {
        if (access.data < held.data || access.data + access.bytes > held.data + held.bytes)
          continue;
        is_cached = true;
        is_dirty = is_dirty || held.writes;
      }
    }
    const std::size_t moves = (is_cached ? 0 : 1) + (access.writes && !is_dirty ? 1 : 0);
    if (moves * access.bytes > 0) missed.push_back(access);
    traffic += moves * access.bytes;
  }
  if (!missed.empty()) passes_.push_back(std::move(missed));
  if (passes_.size() > 2) passes_.pop_front();
  return traffic;
}

void RecentPasses::forget(const std::byte* data, std::size_t bytes) {
  for (auto& pass : passes_) {
    std::erase_if(pass, [&](const Access& held) {
      return held.data < data + bytes && data < held.data + held.bytes;
    });
  }
}

}  // namespace cuda_double
