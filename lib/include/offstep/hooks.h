/* The short road from a C or CUDA trainer's own AdamW to offstep's. Link with -loffstep_hooks.
 *
 * Calls name tensors by their memory. One call may cover any run of whole tensors that lie end to
 * end, such as a layer or all of a flat buffer; counts are in elements. `stream` is the trainer's
 * CUDA stream, and null for host memory. One thread at a time may use a handle.
 *
 * These variables override the config, so that a built trainer can be tuned:
 *     OFFSTEP_MASTER_WEIGHTS=0|1   OFFSTEP_MOMENTS=bf16|fp32|int8
 *     OFFSTEP_MAX_GRAD_NORM=1.0    OFFSTEP_TRANSFER=auto|stream|in_place
 *     OFFSTEP_BUCKET_BYTES=N       OFFSTEP_SEED=N
 */
#ifndef OFFSTEP_HOOKS_H
#define OFFSTEP_HOOKS_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include <offstep/offstep.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct offstep_hooks offstep_hooks;

typedef struct offstep_hooks_config {
  size_t size;
  int32_t dtype;            /* of weights and gradients; default: OFFSTEP_BF16 */
  int32_t device;           /* default: OFFSTEP_HOST */
  double beta1, beta2, eps; /* default: torch.optim.AdamW's */
  double max_grad_norm;     /* clip every step, and skip any that is not finite; default: never */
  uint64_t seed;
  /* The step returns before the weights are back: call offstep_hooks_before_use for all of them. */
  int64_t overlap;
  /* Precision, threads and ranks; may be null. Gradients are always offloaded. With ranks, these
   * calls are collective, and the gradients are averaged (ZeRO-2). */
  const offstep_config* engine;
} offstep_hooks_config;

OFFSTEP_API void offstep_hooks_config_init(offstep_hooks_config* config, size_t size);
OFFSTEP_API offstep_status offstep_hooks_create(const offstep_hooks_config* config,
                                                offstep_hooks** created);
OFFSTEP_API void offstep_hooks_destroy(offstep_hooks* hooks);

/* The message of this thread's last failed offstep_hooks call. */
OFFSTEP_API const char* offstep_hooks_last_error(void);

/* Once for each tensor, or for each run of tensors with one decay. The next call of another kind
 * takes the host memory for all that have been registered, and gives every rank rank 0's weights.
 */
OFFSTEP_API offstep_status offstep_hooks_register(offstep_hooks* hooks, const char* name,
                                                  void* weights, int64_t count,
                                                  double weight_decay);

/* Adds the gradient of these weights to the host's sum, after the work now queued on the stream.
 * Among ranks, a micro-batch ends when every tensor has a gradient, or one gets its next. */
OFFSTEP_API offstep_status offstep_hooks_gradient_ready(offstep_hooks* hooks, const void* weights,
                                                        int64_t count, const void* gradient,
                                                        void* stream);
/* Waits until every gradient in this memory has been read, so that you may overwrite it. */
OFFSTEP_API offstep_status offstep_hooks_before_gradient_write(offstep_hooks* hooks,
                                                               const void* gradient, int64_t count,
                                                               void* stream);
/* The global 2-norm of the sums, for logging, or for clipping of your own by `gradient_scale`. */
OFFSTEP_API offstep_status offstep_hooks_norm(offstep_hooks* hooks, double* norm, void* stream);
/* Steps every tensor that has a sum, on `gradient_scale` times it, and drops the sums. */
OFFSTEP_API offstep_status offstep_hooks_step(offstep_hooks* hooks, double lr,
                                              double gradient_scale, void* stream);
/* Waits until the new values of these weights, which may be any part of a tensor, are in place. */
OFFSTEP_API offstep_status offstep_hooks_before_use(offstep_hooks* hooks, const void* weights,
                                                    int64_t count, void* stream);

/* The optimizer underneath, for the rest of offstep.h: checkpoints, statistics, announcing edits.
 * Tensors have the indices 0, 1, 2 and so on, as they were registered. It stays the handle's. */
OFFSTEP_API offstep_status offstep_hooks_optimizer(offstep_hooks* hooks,
                                                   offstep_optimizer** optimizer, void* stream);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
