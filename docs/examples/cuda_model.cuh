// The model that the CUDA examples train: tiny_model.h's, with a kernel for its forward and
// backward.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "tiny_model.h"

inline void cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  exit(1);
}

template <class T>
T* zeros_on_gpu(size_t count) {
  T* memory = nullptr;
  cuda(cudaMalloc(&memory, count * sizeof(T)));
  cuda(cudaMemset(memory, 0, count * sizeof(T)));
  return memory;
}

struct Batch {
  int places[BATCH];
};

// A block for each example, and a thread for each byte that may come next.
__global__ void forward_and_backward_kernel(const __nv_bfloat16* w, const unsigned char* bytes,
                                            Batch batch, float* sums) {
  __shared__ float hidden[WIDTH], odds[BYTES], errors[BYTES];
  const int at = batch.places[blockIdx.x], t = threadIdx.x;
  const auto row = [&](int back) { return (back * BYTES + bytes[at - 1 - back] % BYTES) * WIDTH; };
  if (t < WIDTH) {
    float sum = 0;
    for (int back = 0; back < CONTEXT; ++back) sum += __bfloat162float(w[row(back) + t]);
    hidden[t] = tanhf(sum);
  }
  __syncthreads();
  float logit = 0, total = 0;
  for (int i = 0; i < WIDTH; ++i)
    logit += hidden[i] * __bfloat162float(w[EMBEDDING + t * WIDTH + i]);
  odds[t] = expf(logit);
  __syncthreads();
  for (int next = 0; next < BYTES; ++next) total += odds[next];
  errors[t] = odds[t] / total - (t == bytes[at] % BYTES ? 1 : 0);
  for (int i = 0; i < WIDTH; ++i)
    atomicAdd(&sums[EMBEDDING + t * WIDTH + i], errors[t] * hidden[i]);
  __syncthreads();
  if (t >= WIDTH) return;
  float back_error = 0;
  for (int next = 0; next < BYTES; ++next) {
    back_error += errors[next] * __bfloat162float(w[EMBEDDING + next * WIDTH + t]);
  }
  back_error *= 1 - hidden[t] * hidden[t];
  for (int back = 0; back < CONTEXT; ++back) atomicAdd(&sums[row(back) + t], back_error);
}

__global__ void take_sums_kernel(float* sums, __nv_bfloat16* gradient) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  gradient[i] = __float2bfloat16(sums[i]);
  sums[i] = 0;
}

constexpr int kThreads = 256, kBlocks = PARAMS / kThreads;
static_assert(PARAMS % kThreads == 0);

// Weights and gradients are each one flat buffer on GPU 0.
struct Model {
  Model(int argc, char** argv) : length(start_model(argc, argv)) {
    cuda(cudaMemcpy(weights, ::weights, sizeof ::weights, cudaMemcpyHostToDevice));
    cuda(cudaMemcpy(bytes, text, length, cudaMemcpyHostToDevice));
    cuda(cudaStreamCreate(&stream));
  }

  // Queues the gradient of a batch.
  void backward() {
    Batch batch;
    for (int& place : batch.places) {
      place = static_cast<int>(CONTEXT + random_below(length - CONTEXT));
      if (place % 10 == 0) --place;
    }
    forward_and_backward_kernel<<<BATCH, BYTES, 0, stream>>>(weights, bytes, batch, sums);
    take_sums_kernel<<<kBlocks, kThreads, 0, stream>>>(sums, gradient);
    cuda(cudaGetLastError());
  }

  // By the plain C model, as an independent judge.
  float loss() {
    cuda(cudaStreamSynchronize(stream));
    cuda(cudaMemcpy(::weights, weights, sizeof ::weights, cudaMemcpyDeviceToHost));
    return held_out_loss(length);
  }

  size_t length;
  __nv_bfloat16* weights = zeros_on_gpu<__nv_bfloat16>(PARAMS);
  __nv_bfloat16* gradient = zeros_on_gpu<__nv_bfloat16>(PARAMS);
  float* sums = zeros_on_gpu<float>(PARAMS);
  unsigned char* bytes = zeros_on_gpu<unsigned char>(length);
  cudaStream_t stream = nullptr;
};
