/* Paging: weights live in host memory, and each is on the device only around its uses.
 *
 * Add each weight, and then bracket the kernels that read it with acquire and release. The pager
 * learns the order of those uses, fetches ahead of it, and evicts what is needed last. An order
 * that changes costs time, never correctness.
 *
 * To train a paged weight, add it here first. Then give offstep_add_tensors the same host pointer
 * as `weights`, with the pager's device, where its gradients are. The optimizer steps that memory
 * and keeps no other copy, and each use waits for its own weight's step. This does not work with
 * ranks.
 *
 * The rules of offstep.h on statuses, threads and forks hold here too.
 */
#ifndef OFFSTEP_PAGER_H
#define OFFSTEP_PAGER_H

#include "offstep.h"

/* NOLINTBEGIN(modernize-*): this is C. */
#ifdef __cplusplus
extern "C" {
#endif

typedef struct offstep_pager offstep_pager;

/* `device` is a GPU's ordinal, or OFFSTEP_HOST, whose copies are real too. */
OFFSTEP_API offstep_status offstep_pager_create(int32_t device, offstep_pager** created);
/* Waits for copies, steps and released uses, so that you may free all memory. Takes null too. */
OFFSTEP_API void offstep_pager_destroy(offstep_pager* pager);

/* `host` stays yours, and holds the weight's values already. `index` is yours to choose, from 0;
 * `name` is for messages, and may be null. With `pin`, the pager pins it, which makes copies
 * faster; leave that off for a mapped file. Memory that does not start a page has its two ends left
 * unpinned. Add weights in the order that forward uses them, which is the first guess. */
OFFSTEP_API offstep_status offstep_pager_add(offstep_pager* pager, int32_t index, const char* name,
                                             void* host, int64_t bytes, int32_t pin);
/* Waits until the pager has done with that memory. */
OFFSTEP_API offstep_status offstep_pager_remove(offstep_pager* pager, int32_t index);

/* Sets the budget: all device memory for weights, of which each takes a multiple of 512 bytes. With
 * null the pager allocates it, as it does the default at the first use if you have not called this.
 * Memory of your own must have no work queued on it. With 0 bytes the pager holds none. This waits
 * until the earlier memory is free, and fails while a weight is acquired. */
OFFSTEP_API offstep_status offstep_pager_set_memory(offstep_pager* pager, void* memory,
                                                    int64_t bytes);

/* Starts fetching a weight that the learnt order would not foresee, if there is room. It keeps
 * that room until its use, or the end of the next pass, unless an acquire needs it. */
OFFSTEP_API offstep_status offstep_pager_prefetch(offstep_pager* pager, int32_t index);
/* Gives each weight's device pointer, which work that you now queue on `stream` may read. On a GPU,
 * your thread waits only for a step of these weights; the stream waits for their copies. Fails with
 * OFFSTEP_OUT_OF_MEMORY if they do not fit in the budget, around those that are acquired, which
 * cannot move. So acquire the weights of one kernel in one call. */
OFFSTEP_API offstep_status offstep_pager_acquire(offstep_pager* pager, const int32_t* indices,
                                                 size_t count, void* stream, void** pointers);
/* Says that all the work which reads those pointers is queued on `stream`. One for each acquire.
 * After OFFSTEP_DEVICE_ERROR the weights are released too, but the pager can fetch no more. */
OFFSTEP_API offstep_status offstep_pager_release(offstep_pager* pager, const int32_t* indices,
                                                 size_t count, void* stream);
/* Call this after each backward, or after a forward that has none. It helps to learn the order. */
OFFSTEP_API offstep_status offstep_pager_end_pass(offstep_pager* pager);

/* Waits until you may read the weight in host memory or, with `edits`, write it. Finish an edit
 * before any other call on the pager or the optimizer. Later uses see it. */
OFFSTEP_API offstep_status offstep_pager_before_host_use(offstep_pager* pager, int32_t index,
                                                         int32_t edits);

/* The memory that the machine and this process's cgroups can still give, or -1 if that is unknown.
 * It tells whether weights should stay in a mapped file. */
OFFSTEP_API int64_t offstep_free_host_bytes(void);

typedef struct offstep_pager_stats {
  size_t size;
  int64_t host_bytes;        /* of the weights */
  int64_t pinned_bytes;      /* the part of that which is pinned */
  int64_t unpinnable_bytes;  /* the part that the system refused to pin */
  int64_t default_bytes;     /* the default budget: enough to keep the link busy */
  int64_t device_bytes;      /* the budget now */
  int64_t peak_device_bytes; /* this and the next two count from the pager's creation */
  int64_t bytes_to_device;
  int64_t misses; /* uses of a weight that was neither on the device nor on its way */
  /* How long your streams waited for weights in the last iteration that the device has finished.
   * That is a pass or, if an optimizer steps the weights, the passes from one step to the next. */
  double waited_seconds;
  double total_waited_seconds; /* all such waits that are over, since the pager's creation */
} offstep_pager_stats;

/* Set stats->size first; there is no other input. */
OFFSTEP_API offstep_status offstep_pager_get_stats(offstep_pager* pager,
                                                   offstep_pager_stats* stats);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
