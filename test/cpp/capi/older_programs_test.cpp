// Programs that were built with a released header, whose structs are shorter than today's.
#include "offstep/hooks.h"
#include "test/cpp/support/trainer.h"

namespace {

// The sizes in the first released header.
constexpr std::size_t kReleasedConfigBytes = 64;
constexpr std::size_t kReleasedStatsBytes = 152;

// One of today's structs, with rubbish wherever an older program would have something else.
template <class Struct>
Struct of_rubbish() {
  Struct value;
  std::memset(&value, 0x5A, sizeof value);
  return value;
}

}  // namespace

TEST_CASE("a config of the released size is not read or written beyond its end") {
  auto config = of_rubbish<offstep_config>();
  offstep_config_init(&config, kReleasedConfigBytes);
  CHECK(config.clipping == 0x5A5A5A5A);
  offstep_optimizer* optimizer = nullptr;
  OK(offstep_create(&config, &optimizer));
  offstep_destroy(optimizer);

  auto hooks_config = initialised(offstep_hooks_config_init);
  hooks_config.engine = &config;
  offstep_hooks* hooks = nullptr;
  CHECK(offstep_hooks_create(&hooks_config, &hooks) == OFFSTEP_OK);
  offstep_hooks_destroy(hooks);

  config.size += 4;
  REFUSED(offstep_create(&config, &optimizer), OFFSTEP_INVALID_ARGUMENT, "config.size is 68");
}

TEST_CASE("stats of the released size are filled to their end, and no further") {
  Trainer trainer({.route = kStreamed});
  trainer.train(1);
  auto stats = of_rubbish<offstep_stats>();
  stats.size = kReleasedStatsBytes;
  OK(offstep_get_stats(trainer.optimizer, &stats));
  CHECK(stats.size == kReleasedStatsBytes);
  CHECK(stats.upload_seconds == trainer.stats().upload_seconds);
  CHECK(stats.waited_seconds == of_rubbish<offstep_stats>().waited_seconds);
  CHECK(stats.bound == of_rubbish<offstep_stats>().bound);
}
