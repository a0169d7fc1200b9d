/* offstep: AdamW on the CPU, for tensors in host or GPU memory. This header is the C reference.
 *
 * Calls that can fail return a status, and offstep_last_error() then names the cause. Unless the
 * status is OFFSTEP_DEVICE_ERROR or OFFSTEP_RANK_ERROR, or the call says otherwise, a failed call
 * has changed nothing.
 *
 * Structs begin with their size, so that they can grow. Fill each that is an input with its init
 * function first:
 *     offstep_config config;
 *     offstep_config_init(&config, sizeof config);
 *
 * Any thread may call; calls on one optimizer take turns. An optimizer belongs to the process that
 * made it: in a forked child calls fail, destroying does nothing, and the state is not mapped.
 */
#ifndef OFFSTEP_OFFSTEP_H
#define OFFSTEP_OFFSTEP_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OFFSTEP_API __attribute__((visibility("default")))

typedef struct offstep_optimizer offstep_optimizer;
typedef struct offstep_lease offstep_lease;

typedef enum offstep_status {
  OFFSTEP_OK = 0,
  OFFSTEP_INVALID_ARGUMENT = 1,
  OFFSTEP_OUT_OF_MEMORY = 2,
  OFFSTEP_INVALID_STATE = 3, /* the call does not suit the mode, this process, or a graph capture */
  OFFSTEP_NONFINITE = 4,     /* the step was skipped, as were the 49 before it */
  OFFSTEP_DEVICE_ERROR = 5,  /* if it came in mid-step, every later step fails with it too */
  OFFSTEP_SYSTEM_ERROR = 6,
  OFFSTEP_RANK_ERROR = 7 /* a collective failed or timed out, and so will every later one */
} offstep_status;

/* Element types. OFFSTEP_INT8 is for moments alone. */
enum {
  OFFSTEP_DEFAULT = 0,
  OFFSTEP_BF16 = 1,
  OFFSTEP_FP16 = 2,
  OFFSTEP_FP32 = 3,
  OFFSTEP_INT8 = 4
};

/* Transfer modes. All give the same bits. */
enum {
  OFFSTEP_TRANSFER_AUTO = 0,    /* stream GPU tensors, and update host tensors in place */
  OFFSTEP_TRANSFER_STREAM = 1,  /* stream host tensors too */
  OFFSTEP_TRANSFER_IN_PLACE = 2 /* refuse GPU tensors */
};

/* How step_in_backward clips. */
enum {
  OFFSTEP_CLIPPING_EXACT = 0,  /* it does not, since that needs every gradient first */
  OFFSTEP_CLIPPING_RUNNING = 1 /* by an estimate of the norm; not with ranks */
};

/* The device number of ordinary memory. GPUs have their CUDA ordinals. */
enum { OFFSTEP_HOST = -1 };

OFFSTEP_API const char* offstep_version(void);

/* The message of this thread's last failed call. Valid until its next failed call. */
OFFSTEP_API const char* offstep_last_error(void);

/* ---- Ranks ----
 *
 * With config.ranks, each rank holds and steps a part of the state. Calls marked "collective" must
 * be made by all ranks in the same order. If one is refused on any rank, or the ranks disagree on
 * its arguments, their hyperparameters or their step counts, it fails on all of them. */

enum {
  OFFSTEP_REDUCE_SCATTER = 0, /* sums `count` elements for each rank; rank r gets the r-th sums */
  OFFSTEP_ALL_GATHER = 1,     /* gives every rank the `count` bytes of each, in the ranks' order */
  OFFSTEP_BROADCAST = 2       /* gives every rank the `count` bytes of `root`; input is output */
};

enum { OFFSTEP_COLLECTIVE_SLOTS = 16 };

typedef struct offstep_collective {
  size_t size;
  void* context; /* from offstep_ranks */
  int32_t kind;
  int32_t slot;      /* below OFFSTEP_COLLECTIVE_SLOTS; no two collectives in flight share one */
  const void* input; /* both are memory of the ranks' device, and apart except in a broadcast */
  void* output;
  int64_t count;
  void* stream;  /* on a GPU, queue the collective here */
  int32_t dtype; /* of a reduce-scatter */
  int32_t root;
  int64_t pending; /* set this in `wait` to be asked again, until the timeout */
  /* Of a reduce-scatter, with ranks.applies_scale: give the sums times this. Multiply first, or sum
   * in a wider type, so that they cannot overflow. It is exact in `dtype`. Otherwise it is 1. */
  double scale;
} offstep_collective;

/* Holds a ncclUniqueId. One rank makes it, and sends it to the others by any means. */
typedef struct offstep_nccl_id {
  char bytes[128];
} offstep_nccl_id;

OFFSTEP_API offstep_status offstep_make_nccl_id(offstep_nccl_id* id);

typedef struct offstep_ranks {
  size_t size;
  int32_t rank, world_size; /* not needed with nccl_comm */
  int32_t device;           /* whose memory the collectives take; default: OFFSTEP_HOST */
  /* The default, 1, averages the ranks' gradients. With 0 you have already done that. */
  int32_t reduce_gradients;
  double timeout_seconds; /* for any one wait on the other ranks; default: 600 */

  /* Set one of the next three. */
  /* Your ncclComm_t. An OFFSTEP_RANK_ERROR or a device error in a collective call aborts it, as
   * does destroying the optimizer in mid-backward. */
  void* nccl_comm;
  const offstep_nccl_id* nccl_id; /* for a communicator of offstep's own */
  /* Your own collectives. Both return 0 unless they failed, run on the thread that called offstep,
   * and must not call the optimizer. In host memory a collective may still be running when `start`
   * returns, if `wait` then completes it. A broadcast there may be straight into your weights:
   * after a failure, stop it before you free them. */
  int (*start)(offstep_collective* collective);
  int (*wait)(offstep_collective* collective); /* may be null */
  void* context;
  /* Set this if `start` applies a collective's scale. Otherwise offstep scales the input on the
   * host. On a GPU it does that only for fp16, and it is slow. */
  int64_t applies_scale;
} offstep_ranks;

OFFSTEP_API void offstep_ranks_init(offstep_ranks* ranks, size_t size);

/* ---- Setting up ---- */

typedef struct offstep_config {
  size_t size;
  int32_t master_weights;    /* keep bf16 weights to fp32 precision; fp16 ones always are */
  int32_t moments;           /* OFFSTEP_BF16, _FP32 or _INT8. Default: the tensor's. fp16: fp32 */
  int32_t transfer;          /* OFFSTEP_TRANSFER_* */
  int32_t threads;           /* 0: OFFSTEP_THREADS, or else one for each usable core */
  int32_t offload_gradients; /* gradients come by offstep_gradient_ready, and the host sums them */
  int32_t step_in_backward;  /* gradients come by offstep_gradient_ready, which starts their step */
  int64_t bucket_bytes;      /* 0: the default. A bucket always has room for 8192 elements */
  /* Runs on the calling thread, and must not call the optimizer. Null: print to stderr. */
  void (*warn)(const char* message, void* context);
  void* warn_context;
  const offstep_ranks* ranks; /* null: this process is on its own */
  int32_t clipping;           /* OFFSTEP_CLIPPING_*; see offstep_set_running_limit */
  /* Fill in waited_seconds and bound in offstep_stats. Calls that wait then look at the stream that
   * you last gave for each GPU, so do not destroy that one. */
  int32_t measure_waits;
  /* Above 0, keep an fp32 average of the weights, in offstep_state. Each step of a tensor makes it
   * ema_decay * average + (1 - ema_decay) * weight. It must be below 1. */
  double ema_decay;
} offstep_config;

OFFSTEP_API void offstep_config_init(offstep_config* config, size_t size);
/* Collective. */
OFFSTEP_API offstep_status offstep_create(const offstep_config* config,
                                          offstep_optimizer** created);
/* Waits for what is in flight, then frees memory and threads. Takes null too. */
OFFSTEP_API void offstep_destroy(offstep_optimizer* optimizer);

/* The defaults are those of torch.optim.AdamW. */
typedef struct offstep_group {
  size_t size;
  double lr, beta1, beta2, eps, weight_decay;
  uint64_t seed; /* of stochastic rounding */
  int32_t maximize;
  int32_t l2_decay; /* add weight_decay times the weight to the clipped gradient, as Adam does */
} offstep_group;

OFFSTEP_API void offstep_group_init(offstep_group* group, size_t size);
/* Makes or changes a group. A step that has started keeps the values that it started with. */
OFFSTEP_API offstep_status offstep_set_group(offstep_optimizer* optimizer, int32_t index,
                                             const offstep_group* group);
/* Set group->size first. */
OFFSTEP_API offstep_status offstep_get_group(offstep_optimizer* optimizer, int32_t index,
                                             offstep_group* group);

typedef struct offstep_tensor {
  size_t size;
  const char* name; /* for messages; copied; may be null */
  void* weights;    /* contiguous, and overlapping no other tensor's; or paged, as pager.h says */
  int64_t element_count;
  int32_t
      index; /* yours to choose, below 2^24. Names the tensor in calls, and seeds its rounding */
  int32_t dtype;  /* required: OFFSTEP_BF16, _FP16 or _FP32, for the gradient too */
  int32_t device; /* default: OFFSTEP_HOST */
  int32_t group;  /* already set; default: 0 */
  int64_t amsgrad;
  /* Any text that tells this tensor from others of its size, such as "[768, 3072]". Ranks and
   * checkpoints must agree on it. Copied; may be null. */
  const char* shape;
  /* By default, -1, every rank has the whole tensor on the ranks' device, and offstep slices it.
   * Otherwise this rank has only element_count elements of total_elements, from first_element, and
   * their gradient comes reduced. Ranks may hold the same elements, even all of them. */
  int64_t total_elements;
  int64_t first_element;
} offstep_tensor;

OFFSTEP_API void offstep_tensor_init(offstep_tensor* tensor, size_t size);
/* Takes the host memory for these tensors, at any time. Few large calls make few large slabs.
 * Weights are first read by the tensor's first step. Collective: tensors that every rank has whole
 * get the weights of rank 0, after the work on the stream of offstep_set_stream. */
OFFSTEP_API offstep_status offstep_add_tensors(offstep_optimizer* optimizer,
                                               const offstep_tensor* tensors, size_t count);

/* Announces that you changed a tensor's weights, or moved them on their device. A streamed tensor
 * is stepped from a host copy, so its next step would undo a change that is not announced. */
OFFSTEP_API offstep_status offstep_set_weights(offstep_optimizer* optimizer, int32_t index,
                                               void* weights);

/* The CUDA stream that your work on this GPU is on; at first, the null stream. offstep_step and
 * offstep_gradient_norm read gradients, and overwrite weights, only after the work queued there.
 * While it captures a graph they fail with OFFSTEP_INVALID_STATE, as offstep_gradient_ready does
 * for its own stream. */
OFFSTEP_API offstep_status offstep_set_stream(offstep_optimizer* optimizer, int32_t device,
                                              void* stream);

/* ---- Stepping ---- */

typedef struct offstep_step_options {
  size_t size;
  /* By tensor index; a tensor whose entry is null or missing is left alone. Only read. Leave this
   * empty with offload_gradients or step_in_backward. */
  const void* const* gradients;
  size_t gradient_count;
  double gradient_scale; /* multiplies every gradient, before the norm; default: 1 */
  double max_grad_norm;  /* clips by the global 2-norm; default: infinity */
  /* The norm before gradient_scale, if you have it: copies then need not wait for the host to take
   * it. Infinity or NaN counts as a gradient that is not finite. Default: -1, unknown. */
  double grad_norm;
  int32_t skip_nonfinite; /* 1, 0, or the default, -1: on when clipping */
  int32_t measure_norm;   /* take the norm for offstep_stats, even if nothing needs it */
  int32_t keep_gradients; /* keep the host's sums; by default a step, skipped or not, drops them */
  /* Return once the gradients have been read, and the norm taken if one is needed. Then call
   * offstep_before_use or offstep_wait before touching weights. */
  int32_t overlap;
} offstep_step_options;

OFFSTEP_API void offstep_step_options_init(offstep_step_options* options, size_t size);
/* Steps every tensor that has a gradient; each counts its own steps. On return the new weights are
 * in place. A skipped step changes nothing, is counted, warns, and returns OFFSTEP_OK.
 * Collective. A sliced tensor is stepped if any rank has a gradient for it, and cannot overlap. */
OFFSTEP_API offstep_status offstep_step(offstep_optimizer* optimizer,
                                        const offstep_step_options* options);

/* The global 2-norm of these gradients or, given none, of the host's sums. Collective. */
OFFSTEP_API offstep_status offstep_gradient_norm(offstep_optimizer* optimizer,
                                                 const void* const* gradients,
                                                 size_t gradient_count, double* norm);

/* Steps send these tensors first, in this order: give the order in which forward uses them. */
OFFSTEP_API offstep_status offstep_set_order(offstep_optimizer* optimizer, const int32_t* indices,
                                             size_t count);
/* Waits until this tensor's new weights are in place, for work on any stream. */
OFFSTEP_API offstep_status offstep_before_use(offstep_optimizer* optimizer, int32_t index);
/* Waits for everything in flight. */
OFFSTEP_API offstep_status offstep_wait(offstep_optimizer* optimizer);

/* Fails, naming the first line that differs, unless every rank is here with the same text. So it is
 * a safe way into collectives of your own. Collective. */
OFFSTEP_API offstep_status offstep_agree(offstep_optimizer* optimizer, const char* text);

enum { OFFSTEP_ALL_JOINED = 0, OFFSTEP_FOLLOWED_GRADIENTS = 1, OFFSTEP_FOLLOWED_STEP = 2 };

/* For a rank that has run out of batches: takes part in the others' next backward, norm or step,
 * with their hyperparameters and gradients of zero. Call it until `followed` is OFFSTEP_ALL_JOINED,
 * on every rank. The mean is over all ranks unless `divide_by_active_ranks`. Not for shards. */
OFFSTEP_API offstep_status offstep_join(offstep_optimizer* optimizer,
                                        int32_t divide_by_active_ranks, int32_t* followed);

/* ---- Gradients handed over during backward (offload_gradients or step_in_backward) ---- */

/* Starts adding this gradient to the tensor's sum on the host, after the work now queued on
 * `stream` (null for a host tensor). With step_in_backward it starts the tensor's step instead:
 * queue the last reader of its weights first. offstep_step then always ends that step and drops the
 * gradients, but fails afterwards if it is asked to scale, to skip or to clip below the running
 * limit, or if a group has changed in between.
 *
 * For sliced tensors a backward is collective, from its first gradient to offstep_end_backward.
 * Each takes one gradient in it. Giving the same pointer again says that you have added to that
 * gradient, and fails if it has been read. */
OFFSTEP_API offstep_status offstep_gradient_ready(offstep_optimizer* optimizer, int32_t index,
                                                  const void* gradient, void* stream);
/* The same, with the gradient's 2-norm: one float on the tensor's device, which is ready and is
 * kept as the gradient is. With step_in_backward the norm is then known without waiting for the
 * workers. Running clipping of GPU tensors without it costs an array for all the gradients. */
OFFSTEP_API offstep_status offstep_gradient_ready_with_norm(offstep_optimizer* optimizer,
                                                            int32_t index, const void* gradient,
                                                            const float* norm, void* stream);
/* While this is on, step_in_backward only adds gradients to the sums, and the first takes the host
 * memory for those. A tensor's next gradient after that steps it from its whole sum, and
 * offstep_step steps any that got none. It has no effect in other modes. */
OFFSTEP_API offstep_status offstep_set_accumulating(offstep_optimizer* optimizer,
                                                    int32_t accumulating);
/* Waits until the tensor's last gradient has been read, so that you may overwrite or free it. A
 * sliced tensor that came far out of the usual order, or not yet on every rank, may have to wait
 * for the end of backward: this then fails with OFFSTEP_INVALID_STATE. */
OFFSTEP_API offstep_status offstep_before_gradient_write(offstep_optimizer* optimizer,
                                                         int32_t index);
/* Reduces what is left of the sliced tensors, with zeros where this rank gave no gradient. The norm
 * and the step do this themselves. Does nothing if no such backward has begun. */
OFFSTEP_API offstep_status offstep_end_backward(offstep_optimizer* optimizer);
/* Multiplies the sum. This is only recorded, and folded into the next use of the sum. */
OFFSTEP_API offstep_status offstep_scale_sum(offstep_optimizer* optimizer, int32_t index,
                                             double scale);
/* Leaves the tensor a gradient of zeros, which is stepped, or else none at all. */
OFFSTEP_API offstep_status offstep_reset_sum(offstep_optimizer* optimizer, int32_t index,
                                             int32_t to_zeros);
/* Of a sliced tensor's whole sum, but of a shard's own part. Not collective. */
OFFSTEP_API offstep_status offstep_sum_norm(offstep_optimizer* optimizer, int32_t index,
                                            double* norm);
/* Writes the sum to element_count floats in host memory. Not for sliced tensors. Once
 * step_in_backward has stepped a tensor, it has the gradient only if the tensor is streamed, and
 * has under 16384 elements or is in a model of at most six buckets. */
OFFSTEP_API offstep_status offstep_read_sum(offstep_optimizer* optimizer, int32_t index,
                                            float* values);

/* ---- Running clipping ---- */

/* The limit for the steps that begin from now on; at first, infinity. Each tensor is scaled by an
 * estimate of the global norm, and what is applied stays within 1.25 times the limit. A tensor
 * whose gradient is not finite is not stepped, nor is any that comes after it; that counts as a
 * skipped step. The very first step waits for offstep_step, which clips it exactly. Until then the
 * moments may hold its gradients. */
OFFSTEP_API offstep_status offstep_set_running_limit(offstep_optimizer* optimizer,
                                                     double max_grad_norm);
/* The history that the estimate rests on, which checkpoints keep: for indices 0 to count - 1, each
 * tensor's recent share of the squared norm, or 0 for none. Setting leaves later indices none. */
OFFSTEP_API offstep_status offstep_get_norm_shares(offstep_optimizer* optimizer, double* shares,
                                                   size_t count);
OFFSTEP_API offstep_status offstep_set_norm_shares(offstep_optimizer* optimizer,
                                                   const double* shares, size_t count);

/* ---- State. The two that get it wait for the step in flight. After a device error they still
 * work, unless it stopped a step half-way. ---- */

/* The live state, in host memory: read it to save, and write it between steps to load. */
typedef struct offstep_state {
  size_t size;
  /* The host's copy of streamed weights, which matches the moments even after a device error. Null
   * in place, if paged, and while it is out of date. */
  const void* weights;
  void* exp_avg;
  void* exp_avg_sq;
  void* max_exp_avg_sq;      /* null without amsgrad */
  int16_t* master_remainder; /* what each weight lacks of its master value; null without those */
  int64_t moment_dtype;
  int64_t first_element, element_count; /* the part of the tensor that these arrays are for */
  int64_t has_sum;                      /* whether the host holds a gradient for it */
  /* Null without ema_decay. It is NaN at first, and after a load that had none. The tensor's next
   * step then starts it from the weights that it finds. */
  float* ema;
} offstep_state;

/* Set state->size first; there is no other input. */
OFFSTEP_API offstep_status offstep_get_state(offstep_optimizer* optimizer, int32_t index,
                                             offstep_state* state);
/* An OFFSTEP_INT8 array of `count` elements is `count` codes, then a scale byte for each 256 of
 * them. These convert a whole one to the bits of bf16 values, exactly, and from them, to the
 * nearest. `squared` is 0 for exp_avg, and 1 for the other two. */
OFFSTEP_API offstep_status offstep_decode_int8(const void* array, size_t count, int32_t squared,
                                               uint16_t* values);
OFFSTEP_API offstep_status offstep_encode_int8(void* array, size_t count, int32_t squared,
                                               const uint16_t* values);
/* For indices 0 to count - 1. An index with no tensor gets 0. */
OFFSTEP_API offstep_status offstep_get_step_counts(offstep_optimizer* optimizer, int64_t* steps,
                                                   size_t count);
OFFSTEP_API offstep_status offstep_set_step_count(offstep_optimizer* optimizer, int32_t index,
                                                  int64_t steps);

/* Keeps the state of the tensors added so far in memory until released, even past destroy. */
OFFSTEP_API offstep_status offstep_lease_state(offstep_optimizer* optimizer, offstep_lease** lease);
OFFSTEP_API void offstep_release_state(offstep_lease* lease);

/* ---- Checkpoints: a folder, which all ranks must see. Weights are yours to save and load, before
 * or after; announce loaded ones with offstep_set_weights. ---- */

/* Saves the state, step counts and groups. Makes the folder, or replaces the checkpoint in it at
 * one stroke, and leaves its other files alone. `notes` is any UTF-8 text of yours, or null; rank
 * 0's is kept. Gradients are not saved, so it fails if the host holds any that have not been
 * stepped, unless `allow_pending_sums`. Collective. */
OFFSTEP_API offstep_status offstep_save(offstep_optimizer* optimizer, const char* folder,
                                        const char* notes, int32_t allow_pending_sums);
/* First add the saved tensors, with the same indices, shapes, groups and amsgrad. The ranks, the
 * types and the config may differ. Any other tensor is an error, or with `allow_new_tensors` starts
 * afresh. A checkpoint that is damaged or does not fit is OFFSTEP_INVALID_ARGUMENT. Collective. */
OFFSTEP_API offstep_status offstep_load(offstep_optimizer* optimizer, const char* folder,
                                        int32_t allow_new_tensors);
/* Points at a checkpoint's notes, until this thread next calls this. */
OFFSTEP_API offstep_status offstep_read_notes(const char* folder, const char** notes);

/* ---- Statistics ---- */

typedef struct offstep_stats {
  size_t size;
  const char* backend;     /* "cuda" if any tensor is on a GPU, or else "host" */
  const char* simd_target; /* both strings last as long as the library */
  int32_t threads;         /* the workers that run: fewer than asked for, if some could not start */
  int32_t numa_nodes;
  int64_t bucket_bytes;
  int64_t host_bytes;
  int64_t pinned_bytes;
  int64_t bytes_to_host; /* these five count from the optimizer's creation */
  int64_t bytes_to_device;
  int64_t copies;
  int64_t collectives;
  int64_t skipped_steps;
  /* The rest describe the last step. */
  int64_t last_step_skipped;
  double grad_norm;    /* after gradient_scale and before clipping; -1 if it was not taken */
  double step_seconds; /* inside offstep_step */
  /* The phases overlap, so each is given by when it ended, from the step's start; 0 if it did not
   * happen. */
  double norm_seconds, download_seconds, update_seconds, upload_seconds;
  /* With config.measure_waits, from the end of the step before to the end of the last: how long
   * your stream stood idle, with no work of yours left, while offstep made you wait. */
  double waited_seconds;
  /* What most of that was for: "none", "cores", "host_memory", "link" or "collectives". More values
   * may be added. The string lasts as long as the library. */
  const char* bound;
} offstep_stats;

/* Set stats->size first; there is no other input. Does not wait for an overlapped step. */
OFFSTEP_API offstep_status offstep_get_stats(offstep_optimizer* optimizer, offstep_stats* stats);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
