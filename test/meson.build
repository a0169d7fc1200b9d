# "ninja tests" builds these; tools/dev test runs them, each test case in its own process.
assert(cpp.has_header('doctest/doctest.h'), 'doctest is missing')
source_root = '-DOFFSTEP_SOURCE_ROOT="@0@"'.format(meson.project_source_root())
# Instrumenting the tests' own arithmetic would take most of the time. The sanitizers still see what
# they copy, allocate and lock.
plain = get_option('b_sanitize') != 'none' ? ['-fno-sanitize=all'] : []
quiet = {'build_by_default': false, 'include_directories': includes,
         'cpp_args': [source_root, plain],
         'override_options': ['optimization=1', 'unity=on', 'unity_size=8']}
doctest_main = static_library('doctest_main', 'cpp/support/main.cpp', kwargs: quiet)

# tools/dev fuzz links this with libFuzzer. Here it is only compiled, so that it cannot rot.
fuzzer = static_library('fuzzer', 'fuzz/load_fuzzer.cpp', kwargs: quiet)

programs = [
  fuzzer,
  executable('unit_tests',
             'cpp/simd/kernels_test.cpp', 'cpp/simd/int8_kernels_test.cpp',
             'cpp/simd/arithmetic_kernels_test.cpp',
             'cpp/simd/rounding_test.cpp', 'cpp/plan/planning_test.cpp', 'cpp/plan/slices_test.cpp',
             'cpp/plan/running_clip_test.cpp',
             'cpp/host/host_test.cpp', 'cpp/host/share_test.cpp', 'cpp/pipeline/bucket_test.cpp',
             'cpp/checkpoint/manifest_test.cpp', 'cpp/paging/room_test.cpp',
             'cpp/paging/use_order_test.cpp',
             dependencies: engine, link_whole: doctest_main, kwargs: quiet),
  executable('language_model', '../docs/examples/language_model.c',
             dependencies: [offstep, cpp.find_library('m')], c_args: '-pedantic-errors',
             build_by_default: false),
  executable('paged_model', '../docs/examples/paged_model.c', dependencies: offstep,
             c_args: '-pedantic-errors', build_by_default: false),
]

mpi = dependency('mpi', language: 'c', required: false, include_type: 'system')
if mpi.found() and not meson.is_cross_build()
  programs += executable('language_model_mpi', '../docs/examples/language_model_mpi.c',
                         dependencies: [offstep, mpi, cpp.find_library('m')], build_by_default: false)
endif

if get_option('cuda')
  # Named like the driver, so that programs linked to it hand it to offstep's dlopen.
  cuda_double = shared_library('cuda',
    'cuda_double/bandwidth.cpp', 'cuda_double/capture.cpp', 'cuda_double/clock.cpp',
    'cuda_double/contexts.cpp', 'cuda_double/memory.cpp', 'cuda_double/streams.cpp',
    'cuda_double/traffic.cpp',
    soversion: '1', dependencies: [cuda_header, dependency('threads')], kwargs: quiet)
  nccl_double = shared_library('nccl', 'cuda_double/nccl.cpp', soversion: '2',
    link_with: cuda_double, dependencies: cuda_header, kwargs: quiet)
  on_cuda = declare_dependency(link_with: cuda_double,
                               dependencies: [hooks, cuda_header, dependency('threads')])
  caller = static_library('caller', 'cpp/support/caller.cpp', dependencies: on_cuda, kwargs: quiet)
  trainer = static_library('trainer', 'cpp/support/trainer.cpp', 'cpp/support/world.cpp',
                           dependencies: on_cuda, kwargs: quiet)
  api_cases = static_library('api_cases',
    'cpp/engine/step_test.cpp', 'cpp/engine/sums_test.cpp', 'cpp/pipeline/races_test.cpp',
    'cpp/capi/bad_input_test.cpp', 'cpp/ranks/ranks_test.cpp', 'cpp/ranks/overflow_test.cpp',
    'cpp/checkpoint/checkpoint_test.cpp', 'cpp/hooks/hooks_test.cpp',
    'cpp/engine/accumulating_test.cpp', 'cpp/engine/running_clipping_test.cpp',
    'cpp/engine/first_step_test.cpp', 'cpp/capi/older_programs_test.cpp',
    'cpp/checkpoint/history_test.cpp',
    dependencies: on_cuda, kwargs: quiet)
  paging_cases = static_library('paging_cases',
    'cpp/paging/uses_test.cpp', 'cpp/paging/training_test.cpp', 'cpp/paging/refusals_test.cpp',
    dependencies: on_cuda, kwargs: quiet)
  paging_double_cases = static_library('paging_double_cases',
    'cpp/paging/ordering_test.cpp', 'cpp/paging/faults_test.cpp',
    get_option('b_sanitize') == 'none' ? ['cpp/paging/fork_test.cpp'] : [],
    dependencies: on_cuda, kwargs: quiet)
  with_trainer = quiet + {'dependencies': on_cuda, 'link_with': [trainer, caller]}

  programs += executable('pipeline_tests', 'cpp/support/double_main.cpp', 'cpp/gpu/double_test.cpp',
                         'cpp/gpu/nccl_double_test.cpp', 'cpp/gpu/bandwidth_test.cpp',
                         'cpp/gpu/in_backward_test.cpp', 'cpp/gpu/waits_test.cpp',
                         'cpp/host/thread_limit_test.cpp',
                         link_whole: [api_cases, paging_cases, paging_double_cases],
                         kwargs: with_trainer + {'link_with': [trainer, caller, nccl_double]})
  if get_option('b_sanitize') == 'none'
    programs += [
      # Uses only what a real driver has.
      executable('driver_tests', 'cpp/support/driver_main.cpp',
                 link_whole: [api_cases, paging_cases], kwargs: with_trainer),
      executable('disk_tests', 'cpp/checkpoint/disk_faults_test.cpp', link_whole: doctest_main,
                 export_dynamic: true, kwargs: with_trainer),
      executable('allocation_tests', 'cpp/pipeline/allocation_test.cpp',
                 link_whole: doctest_main, kwargs: with_trainer),
    ]
  endif
endif
alias_target('tests', programs)
