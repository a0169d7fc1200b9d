// A CUDA trainer with an AdamW kernel of its own. cuda_after.cu is the same trainer on offstep.
#include "cuda_model.cuh"

constexpr int kMicroBatches = 2;

__global__ void add_kernel(float* total, const __nv_bfloat16* gradient) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  total[i] += __bfloat162float(gradient[i]);
}

__global__ void adamw_kernel(__nv_bfloat16* w, float* total, float* m, float* v, int step, float lr,
                             float scale) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float g = scale * total[i];
  m[i] = 0.9F * m[i] + 0.1F * g;
  v[i] = 0.999F * v[i] + 0.001F * g * g;
  const float root = sqrtf(v[i] / (1 - powf(0.999F, step)));
  const float change = m[i] / (1 - powf(0.9F, step)) / (root + 1e-8F);
  w[i] = __float2bfloat16(__bfloat162float(w[i]) * (1 - lr * 0.01F) - lr * change);
  total[i] = 0;
}

int main(int argc, char** argv) {
  Model model(argc, argv);
  const float before = model.loss();
  float* total = zeros_on_gpu<float>(PARAMS);
  float* m = zeros_on_gpu<float>(PARAMS);
  float* v = zeros_on_gpu<float>(PARAMS);

  for (int step = 1; step <= STEPS; ++step) {
    for (int micro_batch = 0; micro_batch < kMicroBatches; ++micro_batch) {
      model.backward();
      add_kernel<<<kBlocks, kThreads, 0, model.stream>>>(total, model.gradient);
    }
    adamw_kernel<<<kBlocks, kThreads, 0, model.stream>>>(model.weights, total, m, v, step, 1e-2F,
                                                         1.0F / (BATCH * kMicroBatches));
  }

  printf("held-out loss %.3f -> %.3f\n", before, model.loss());
}
