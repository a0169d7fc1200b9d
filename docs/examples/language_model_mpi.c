/* The same language model on several MPI ranks, with ZeRO-2 and uneven numbers of batches.
 *
 *   mpicc language_model_mpi.c $(pkg-config --cflags --libs offstep) -lm -o language_model_mpi
 *   mpirun -n 2 ./language_model_mpi LICENSE
 */
#include <mpi.h>
#include <offstep/offstep.h>

#include "tiny_model.h"

static MPI_Request requests[OFFSTEP_COLLECTIVE_SLOTS];
static MPI_Op bf16_sum; /* which MPI does not have */

/* NOLINTNEXTLINE(readability-non-const-parameter): the signature is MPI's */
static void add_bf16(void* part, void* total, int* count, MPI_Datatype* type) {
  const uint16_t* from = part;
  uint16_t* to = total;
  (void)type;
  for (int i = 0; i < *count; ++i) to[i] = to_bf16(from_bf16(to[i]) + from_bf16(from[i]));
}

static int start_collective(offstep_collective* c) {
  MPI_Request* request = &requests[c->slot];
  const int count = (int)c->count; /* about a bucket at most */
  switch (c->kind) {
    case OFFSTEP_REDUCE_SCATTER:
      if (c->dtype != OFFSTEP_BF16) return MPI_ERR_TYPE;
      return MPI_Ireduce_scatter_block(c->input, c->output, count, MPI_UINT16_T, bf16_sum,
                                       MPI_COMM_WORLD, request);
    case OFFSTEP_ALL_GATHER:
      return MPI_Iallgather(c->input, count, MPI_BYTE, c->output, count, MPI_BYTE, MPI_COMM_WORLD,
                            request);
    case OFFSTEP_BROADCAST:
      return MPI_Ibcast(c->output, count, MPI_BYTE, c->root, MPI_COMM_WORLD, request);
    default: return MPI_ERR_OP;
  }
}

/* MPI_Wait would do too, but then offstep could not keep to its timeout. */
static int test_collective(offstep_collective* c) {
  int done = 0;
  const int result = MPI_Test(&requests[c->slot], &done, MPI_STATUS_IGNORE);
  c->pending = !done;
  return result;
}

static void check(offstep_status status) {
  if (status == OFFSTEP_OK) return;
  fprintf(stderr, "%s\n", offstep_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static offstep_optimizer* make_optimizer(void) {
  offstep_ranks ranks;
  offstep_ranks_init(&ranks, sizeof ranks);
  MPI_Comm_rank(MPI_COMM_WORLD, &ranks.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks.world_size);
  ranks.start = start_collective;
  ranks.wait = test_collective;

  offstep_optimizer* optimizer;
  offstep_config config;
  offstep_config_init(&config, sizeof config);
  config.ranks = &ranks;
  config.offload_gradients = 1;
  check(offstep_create(&config, &optimizer));

  offstep_group group;
  offstep_group_init(&group, sizeof group);
  group.lr = 1e-2;
  check(offstep_set_group(optimizer, 0, &group));

  offstep_tensor tensors[2];
  for (int i = 0; i < 2; ++i) {
    offstep_tensor_init(&tensors[i], sizeof tensors[i]);
    tensors[i].index = i;
    tensors[i].weights = i == 0 ? weights : weights + EMBEDDING;
    tensors[i].element_count = i == 0 ? EMBEDDING : OUTPUT;
    tensors[i].dtype = OFFSTEP_BF16;
  }
  check(offstep_add_tensors(optimizer, tensors, 2)); /* every rank now has rank 0's weights */
  return optimizer;
}

int main(int argc, char** argv) {
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Op_create(add_bf16, 1, &bf16_sum);
  random_state += rank;
  const size_t length = start_model(argc, argv);
  offstep_optimizer* optimizer = make_optimizer();
  const float before = held_out_loss(length);

  offstep_step_options options;
  offstep_step_options_init(&options, sizeof options);
  options.gradient_scale = 1.0 / BATCH;
  options.max_grad_norm = 1;
  for (int step = 10 * rank; step < STEPS; ++step) {
    backward_on_a_batch(length);
    check(offstep_gradient_ready(optimizer, 1, gradient + EMBEDDING, NULL));
    check(offstep_gradient_ready(optimizer, 0, gradient, NULL));
    check(offstep_step(optimizer, &options));
  }
  /* Out of batches, this rank must still step its slices for the others. */
  for (int32_t followed = -1; followed != OFFSTEP_ALL_JOINED;) {
    check(offstep_join(optimizer, 1, &followed));
  }

  printf("rank %d: held-out loss %.6f -> %.6f\n", rank, before, held_out_loss(length));
  offstep_destroy(optimizer);
  MPI_Op_free(&bf16_sum);
  MPI_Finalize();
  return 0;
}
