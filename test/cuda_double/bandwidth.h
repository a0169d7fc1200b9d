// How copies and the workers share the host's memory. Pure: the caller supplies the time.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <span>
#include <vector>

namespace cuda_double {

// One bandwidth, divided equally among the flows that have bytes to move. What a flow cannot use
// because of its own limit goes to the others. Each flow moves its bytes in order.
class SharedBandwidth {
 public:
  explicit SharedBandwidth(double bytes_per_second) : bytes_per_second_(bytes_per_second) {}

  // Returns the position in the flow at which these bytes end. Times must not go backwards.
  double queue(int flow, double most_bytes_per_second, double bytes, double now);
  // When the flow reaches that position, unless more is queued first, which can only delay it.
  double reached_at(int flow, double position) const;

 private:
  struct Flow {
    double most_bytes_per_second = 0;
    double queued = 0, moved = 0;
  };

  std::map<int, double> rates_of_busy_flows() const;
  void advance_to(double time);

  double bytes_per_second_;
  double now_ = 0;
  std::map<int, Flow> flows_;
};

// A range of host memory that a pass reads, and may also write.
struct Access {
  const std::byte* data;
  std::size_t bytes;
  bool writes;
};

// What one thread has in its cache: the ranges of its last two passes that went to memory.
class RecentPasses {
 public:
  // The bytes that this pass moves between memory and the cache. A write first reads its line.
  std::size_t traffic_of(std::span<const Access> pass);
  // For memory that a copy from the device has overwritten.
  void forget(const std::byte* data, std::size_t bytes);

 private:
  std::list<std::vector<Access>> passes_;
};

}  // namespace cuda_double
