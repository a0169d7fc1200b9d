// Not built with sanitizers, whose own locks do not survive a fork among threads.
#include <sys/wait.h>
#include <unistd.h>

#include "test/cpp/paging/paged_weights.h"

TEST_CASE("a forked child is refused its parent's pager, and can page the same memory itself") {
  PagedWeights weights(OFFSTEP_HOST, {1000});
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    const bool is_refused = weights.acquire({0}) == OFFSTEP_INVALID_STATE;
    weights.close();
    const bool works = offstep_pager_create(OFFSTEP_HOST, &weights.pager) == OFFSTEP_OK &&
                       weights.add(0) == OFFSTEP_OK && weights.acquire({0}) == OFFSTEP_OK;
    _exit(is_refused && works ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}
