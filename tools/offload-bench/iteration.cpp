#include "tools/offload-bench/iteration.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <string_view>
#include <vector>

namespace offstep::bench {
namespace {

// One pass over all the parameters, whose stages overlap each other.
struct Pass {
  double host_bytes;       // for each parameter
  double link_share = 1;   // of the parameters, that cross the link in its busier direction
  double collectives = 0;  // of the whole model
  bool updates = false;

  // The same for only a part of the parameters.
  Pass for_share(double share) const {
    return {host_bytes * share, link_share * share, collectives * share, updates};
  }

  Delay through(const Traffic& traffic) const {
    const std::array stages = {Delay{host_bytes * traffic.host_seconds_per_byte, "host_memory"},
                               Delay{link_share * traffic.link_seconds, "link"},
                               Delay{collectives * traffic.collective_seconds, "collectives"},
                               Delay{updates ? traffic.core_seconds : 0, "cores"}};
    return std::ranges::max(stages, {}, &Delay::seconds);
  }
};

// A pass runs beside `compute_seconds` of the GPU's work, and the head's share of that work runs
// alone, before the pass can start or after it has ended. The embedding's part of the pass cannot
// overlap at all.
Delay beside(double compute_seconds, const Compute& compute, Delay pass) {
  return {std::max(compute.embedding_share * pass.seconds,
                   pass.seconds - (1 - compute.head_share) * compute_seconds),
          pass.bound};
}

// The same, for a backward that another micro-batch follows, whose forward hides the embedding.
Delay before_a_forward(const Compute& compute, Delay pass) {
  const double hidden = std::min(compute.forward_seconds, compute.embedding_share * pass.seconds);
  return {beside(compute.backward_seconds, compute, pass).seconds - hidden, pass.bound};
}

// Every forward and backward fetches the weights, and the update has no copy of its own.
std::vector<Delay> paged_delays_of(const Compute& compute, const Traffic& traffic,
                                   const ParameterBytes& bytes, const Schedule& schedule,
                                   const Paging& paging) {
  const double copy = bytes.gradient;
  const auto forward = [&](double more_bytes, bool updates) {
    return Pass{more_bytes + copy * (paging.forward + paging.activations),
                std::max(paging.forward, paging.activations), 0, updates};
  };
  const auto backward = [&](double more_bytes, double sent, bool updates) {
    const double fetched = paging.backward + paging.activations;
    return Pass{more_bytes + copy * fetched, std::max(sent, fetched), 0, updates};
  };
  // An embedding that no update holds back is fetched before its forward begins.
  const Delay fetch = forward(0, false).through(traffic);
  const Delay plain_forward{
      std::max(0.0, fetch.seconds - (1 - compute.head_share) * compute.forward_seconds),
      fetch.bound};

  const double added = 2 * copy + 2 * bytes.sum;
  const double first = bytes.sum == copy ? 2 * copy : added;
  const int earlier = schedule.micro_batches - 1;
  const double on_host = earlier > 0 ? 1 - schedule.gpu_sum_share : 0;
  std::vector<Delay> delays(earlier, plain_forward);
  for (int batch = 0; batch < earlier; ++batch) {
    const Pass pass = backward(on_host * (batch == 0 ? first : added), on_host, false);
    delays.push_back(before_a_forward(compute, pass.through(traffic)));
  }
  if (!schedule.mode.steps_on_arrival) {
    const Pass last = backward(std::lerp(first, added, on_host), 1, false);
    delays.push_back(beside(compute.backward_seconds, compute, last.through(traffic)));
    const Pass update = forward(schedule.adamw_share * bytes.update, true);
    delays.push_back(beside(compute.forward_seconds, compute, update.through(traffic)));
    return delays;
  }
  // The update is spread over backward and the next forward, but each must fetch its own weights,
  // and backward cannot leave more gradients to be stepped than the host has room for.
  const double share = schedule.adamw_share;
  const Pass back = backward(share * (bytes.update + copy) + on_host * copy, share, true);
  const Pass next = forward(back.host_bytes, true);
  const Pass both{next.host_bytes, paging.forward + paging.backward + paging.activations, 0, true};
  const Delay together =
      beside(compute.backward_seconds + compute.forward_seconds, compute, both.through(traffic));
  const Pass least = backward(share * (copy + (1 - paging.backlog) * bytes.update), share, false);
  const Delay alone = beside(compute.backward_seconds, compute, least.through(traffic));
  if (together.seconds >= alone.seconds + plain_forward.seconds) {
    delays.push_back(together);
  } else {
    delays.insert(delays.end(), {alone, plain_forward});
  }
  return delays;
}

std::vector<Delay> delays_of(const Compute& compute, const Traffic& traffic,
                             const ParameterBytes& bytes, const Schedule& schedule) {
  if (schedule.paging) return paged_delays_of(compute, traffic, bytes, schedule, *schedule.paging);
  // Without FSDP2, offstep runs the collectives, and the step ends before forward begins.
  const double collectives = traffic.collective_seconds > 0 && !schedule.fsdp ? 1 : 0;
  const double copy = bytes.gradient;
  const double share = schedule.adamw_share;
  if (!schedule.mode.arrives_in_backward)
    return {
        Pass{bytes.update + 2 * copy, 1, 2 * collectives, true}.for_share(share).through(traffic)};

  // A gradient lands and is read. If it does not land in its sum, that is read and written too.
  const double added = 2 * copy + 2 * bytes.sum;
  const double first = bytes.sum == copy ? 2 * copy : added;
  const int earlier = schedule.micro_batches - 1;
  const double on_host = earlier > 0 ? 1 - schedule.gpu_sum_share : 0;
  std::vector<Delay> delays;
  for (int batch = 0; batch < earlier; ++batch) {
    const Pass pass{on_host * (batch == 0 ? first : added), on_host, collectives};
    delays.push_back(before_a_forward(compute, pass.through(traffic)));
  }
  if (schedule.mode.steps_on_arrival) {
    // The update reads a sum in place of the gradient, so with a sum the gradient is one more read.
    const Pass pass{bytes.update + 2 * copy + on_host * copy, 1, 2 * collectives, true};
    const double both = compute.backward_seconds + compute.forward_seconds;
    delays.push_back(beside(both, compute, pass.for_share(share).through(traffic)));
    return delays;
  }
  const Pass last{std::lerp(first, added, on_host), 1, collectives};
  delays.push_back(beside(compute.backward_seconds, compute, last.through(traffic)));
  const Delay update =
      Pass{bytes.update + copy, 1, collectives, true}.for_share(share).through(traffic);
  delays.push_back(collectives > 0 ? update : beside(compute.forward_seconds, compute, update));
  return delays;
}

}  // namespace

Delay iteration_delay(const Compute& compute, const Traffic& traffic, const ParameterBytes& bytes,
                      const Schedule& schedule) {
  // FSDP2 gathers the weights for forward and for backward, and reduces the gradients.
  Compute slowed = compute;
  if (schedule.fsdp) {
    slowed.forward_seconds = std::max(compute.forward_seconds, traffic.collective_seconds);
    slowed.backward_seconds = std::max(compute.backward_seconds, 2 * traffic.collective_seconds);
  }
  double total = schedule.micro_batches * ((slowed.forward_seconds - compute.forward_seconds) +
                                           (slowed.backward_seconds - compute.backward_seconds));
  std::map<std::string_view, double> by_bound = {{"collectives", total}};
  for (const Delay& delay : delays_of(slowed, traffic, bytes, schedule)) {
    by_bound[delay.bound] += delay.seconds;
    total += delay.seconds;
  }
  const auto most = std::ranges::max_element(by_bound, {}, [](const auto& x) { return x.second; });
  constexpr double kNegligible = 0.05;  // of the compute
  const double busy = schedule.micro_batches * (compute.forward_seconds + compute.backward_seconds);
  return {total, total < kNegligible * busy ? "none" : most->first.data()};
}

double extra_gpu_bytes(const ParameterBytes& bytes, const Schedule& schedule) {
  // Weights have a checksum taken after a step and before the next, each by rows and by columns.
  // Paged weights need none.
  const double checksums = schedule.paging ? 0 : 4 * bytes.gradient * schedule.adamw_share;
  const double norm = bytes.gradient;
  if (!schedule.mode.arrives_in_backward)
    return checksums + norm + (schedule.micro_batches - 1) * 3 * bytes.gradient;
  const double sums = schedule.micro_batches * (bytes.gradient + 2 * sizeof(float));
  return checksums + (schedule.mode.steps_on_arrival ? norm : 0) + schedule.gpu_sum_share * sums;
}

}  // namespace offstep::bench
