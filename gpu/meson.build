cuda_header = []
gpu_sources = files('no_cuda.cpp')
if get_option('cuda')
  folder = run_command(python, files('find_cuda_header.py'), check: true).stdout().strip()
  cuda_header = declare_dependency(compile_args: folder == '' ? [] : ['-isystem', folder])
  assert(cpp.has_header('cuda.h', dependencies: cuda_header),
         'cuda.h is missing. Run "pip install nvidia-cuda-runtime-cu12", or set CUDA_HOME, ' +
         'or build without GPU support: -Dcuda=false')
  gpu_sources = files('context.cpp', 'cuda_device.cpp', 'nccl_collectives.cpp', 'pinning.cpp')
endif
gpu_library = static_library('gpu', gpu_sources,
  include_directories: includes, dependencies: cuda_header, gnu_symbol_visibility: 'hidden')
