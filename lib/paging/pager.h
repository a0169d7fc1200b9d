// Who may touch a paged weight's two copies:
//
//   host memory    Any number of copies up may read it, or else one update or edit may write it.
//   device memory  The copy stream writes it, after every release of the weights that were there.
//                  The caller's stream reads it from acquire(), after that copy, until release().
#pragma once

#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <thread>

#include "lib/paging/host_pins.h"
#include "lib/paging/room.h"
#include "lib/paging/stall_meter.h"
#include "lib/paging/use_order.h"
#include "offstep/pager.h"

namespace offstep::paging {

// Keeps weights in a buffer on the device around their uses. pager.h documents each call, and one
// thread at a time may make them. An engine's threads may announce writes at any time, and may hold
// Progress's mutex as they do, so the pager never calls an engine.
class Pager {
 public:
  using Indices = std::span<const std::int32_t>;

  Pager(int device_number, std::unique_ptr<device::Device> device);
  ~Pager();

  // The weight of any pager that has exactly this memory, or null. Throws if one only overlaps it.
  static std::shared_ptr<PagedWeight> find(const std::string& name, int device,
                                           std::span<const std::byte> host);

  void add(int index, std::string name, std::span<std::byte> host, bool pins);
  void remove(int index);
  void set_memory(std::byte* memory, std::int64_t bytes);

  void prefetch(int index);
  void acquire(Indices indices, void* stream, std::span<void*> pointers);
  void release(Indices indices, void* stream);
  void end_pass();
  void before_host_use(int index, bool edits);
  offstep_pager_stats stats();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // The state of the device's copy. One that is `wanted` has its room, and waits for a write.
  enum class Copy { stale, wanted, issued };

  // One handle can name another stream on each thread, as CUDA's per-thread default stream does.
  struct CallerStream {
    void* handle;
    std::thread::id thread = std::this_thread::get_id();
    bool operator==(const CallerStream&) const = default;
  };

  // An engine may keep one longer than its pager does, and longer than that pager lives.
  struct Weight final : PagedWeight {
    std::shared_ptr<PagedWeight> successor() noexcept override;
    void begin_write(int follows_device, std::optional<void*> follows) noexcept override;
    void end_write() noexcept override;
    PagingWaits last_waits() override;
    const void* pager() const override;
    std::int64_t room_bytes() const;

    std::shared_ptr<std::mutex> mutex;  // the pager's
    int index = 0, device = 0;
    std::string name;
    std::span<std::byte> host;

    // That mutex guards the rest.
    Pager* owner = nullptr;      // until the weight is removed, which waits for its writers
    int promised_passes = 0;     // by prefetch(), until its next use or that many ends of passes
    bool is_handed_out = false;  // the caller has its pointer
    std::optional<std::int64_t> offset;
    Copy copy = Copy::stale;
    int holds = 0, writers = 0;
    std::unique_ptr<device::Event> arrived, released;
    // The caller's streams that last waited for that copy, and that released the weight.
    std::optional<CallerStream> awaited_on, released_on;
  };

  // All pagers' weights, by their host memory.
  class Directory;
  static Directory& directory();

  Lock enter();
  Weight& at(int index);
  void remove(Lock& lock, Weight& weight);
  void forget(Weight& weight);
  void drop_memory();
  void take_memory(std::byte* memory, std::int64_t bytes);
  std::int64_t default_bytes();

  void make_room_for(std::span<Weight* const> weights);
  bool place(Weight& weight, std::size_t least_distance);
  void evict(Weight& weight);
  static void require_current(const Weight& weight);
  static void let_go(Weight& weight);
  void await_readers(Weight& weight);
  void mark_readers(Indices indices, void* stream);
  void fetch(Weight& weight);
  void finish_copy(const Weight& weight) noexcept;
  void look_ahead();
  void await_copies(Lock& lock, std::span<Weight* const> weights, void* stream);
  template <class Action>
  void quietly(Action action) noexcept;

  const int device_number_;
  std::unique_ptr<device::Device> device_;
  HostPins pins_{*device_};
  StallMeter meter_{*device_};
  device::Buffer own_memory_;
  std::unique_ptr<device::Stream> up_;

  const std::shared_ptr<std::mutex> mutex_ = std::make_shared<std::mutex>();
  std::condition_variable written_;
  std::exception_ptr error_;  // from a call that could not report it
  std::map<int, std::shared_ptr<Weight>> weights_;
  std::map<std::int64_t, Weight*> placed_;  // by offset
  std::vector<Occupant> occupants_;
  std::vector<Weight*> wanted_;
  UseOrder order_;
  std::byte* memory_ = nullptr;
  std::optional<std::int64_t> default_bytes_;
  bool is_ever_stepped_ = false, is_stepped_in_pass_ = false;
  offstep_pager_stats stats_{};
};

// For what must work after a device error too. Says whether the action worked.
template <class Action>
bool ignoring_errors(Action action) noexcept {
  try {
    action();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace offstep::paging
