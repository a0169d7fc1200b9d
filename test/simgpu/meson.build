# The simulated GPU's libraries. A project of its own, since it is never installed with offstep, and
# is built against the headers that came with PyTorch. tools/dev sim builds it, in build/sim.
project('simgpu', 'c', 'cpp', meson_version: '>=1.1',
        default_options: ['cpp_std=c++20', 'optimization=1', 'debug=false', 'warning_level=2',
                          'unity=on', 'unity_size=16'])

nvidia = get_option('nvidia')
common = declare_dependency(
  compile_args: ['-I' + meson.project_source_root() / '../..',
                 '-isystem' + nvidia / 'cu13/include', '-isystem' + nvidia / 'nccl/include'],
  dependencies: [dependency('threads'), dependency('dl')])

stubs = {}
foreach library, source : {'cuda': 'cu13/include/cuda.h', 'cudart': 'cu13/lib/libcudart.so.13',
                           'nccl': 'nccl/lib/libnccl.so.2'}
  stubs += {library: custom_target(input: ['make_stubs.py', nvidia / source],
    output: library + '_stubs.c',
    command: [find_program('python3'), '@INPUT0@', library, '@INPUT1@', '@OUTPUT@'])}
endforeach

cuda = shared_library('cuda', stubs['cuda'],
  '../cuda_double/bandwidth.cpp', '../cuda_double/capture.cpp', '../cuda_double/clock.cpp',
  '../cuda_double/contexts.cpp', '../cuda_double/memory.cpp', '../cuda_double/streams.cpp',
  '../cuda_double/traffic.cpp', 'libcuda/process.cpp', 'libcuda/queries.cpp', 'libcuda/settings.cpp',
  soversion: '1', dependencies: common)

cudart = shared_library('cudart', stubs['cudart'],
  'libcudart/devices.cpp', 'libcudart/errors.cpp', 'libcudart/graphs.cpp', 'libcudart/kernels.cpp',
  'libcudart/memory.cpp', 'libcudart/streams.cpp',
  soversion: '13', dependencies: common, link_with: cuda,
  link_args: '-Wl,--default-symver')

shared_library('nccl', stubs['nccl'],
  'libnccl/collectives.cpp', 'libnccl/communicator.cpp', 'libnccl/groups.cpp', 'libnccl/mesh.cpp',
  'libnccl/reduction.cpp',
  soversion: '2', dependencies: common, link_with: [cuda, cudart])
