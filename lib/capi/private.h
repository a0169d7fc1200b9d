/* Calls for the Python package alone, which ships with the library. This header is not installed,
 * and any release may change it.
 *
 * An external tensor is one that the caller steps. The engine sums, reduces, measures and clips its
 * gradient with the others, and keeps no other memory for it. */
#ifndef OFFSTEP_PRIVATE_H
#define OFFSTEP_PRIVATE_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "offstep/offstep.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Says whether the tensors that are added to this group from now on are external. */
OFFSTEP_API offstep_status offstep_private_set_external(offstep_optimizer* optimizer, int32_t group,
                                                        int32_t is_external);

/* The engine never reads a gradient that is an argument of the step, if its tensor is external, on
 * a GPU and not sliced. Give its norm before any call that would measure it. */
OFFSTEP_API offstep_status offstep_private_set_norm(offstep_optimizer* optimizer, int32_t index,
                                                    double norm);

typedef struct offstep_private_update {
  size_t size;
  int32_t is_due;    /* if not, the tensor had no gradient, or its step was skipped or held */
  int32_t sum_dtype; /* 0: use the gradient that you gave, and not `sum` */
  const void* sum;   /* this rank's part, in host memory; null for zeros */
  double scale;      /* unscales, averages and clips either of the two */
} offstep_private_update;

/* Follows a step, or a gradient that steps in backward, and waits until the scale is known. Each
 * update is due only once. The sum stays as it is until the tensor's next gradient. */
OFFSTEP_API offstep_status offstep_private_take_update(offstep_optimizer* optimizer, int32_t index,
                                                       offstep_private_update* update);

/* How many bytes of the tensor's sum one copy may take from `at`, or 0 if the rest is unpinned. */
OFFSTEP_API offstep_status offstep_private_pinned_run(offstep_optimizer* optimizer, int32_t index,
                                                      const void* at, int64_t* bytes);

/* An array of the caller's state, of which this rank has `count` elements from `first`. */
typedef struct offstep_private_array {
  size_t size;
  const char *name, *type; /* the type is named as in safetensors */
  void* values;
  int64_t total, first, count;
} offstep_private_array;

/* offstep_save and offstep_load, with arrays that every rank lists in the same order. A failed load
 * may have written to them. */
OFFSTEP_API offstep_status offstep_private_save(offstep_optimizer* optimizer, const char* folder,
                                                const char* notes, int32_t allow_pending_sums,
                                                const offstep_private_array* arrays, size_t count);
OFFSTEP_API offstep_status offstep_private_load(offstep_optimizer* optimizer, const char* folder,
                                                const offstep_private_array* arrays, size_t count);

typedef struct offstep_private_memory offstep_private_memory;

/* Host memory that a forked child does not get. It is pinned whole for this GPU, or not at all. */
OFFSTEP_API offstep_status offstep_private_allocate(int32_t device, int64_t bytes,
                                                    offstep_private_memory** memory, void** address,
                                                    int32_t* is_pinned);
OFFSTEP_API void offstep_private_free(offstep_private_memory* memory);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
