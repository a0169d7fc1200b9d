# "ninja tests" builds these; tools/dev test runs them, each test case in its own process.
assert(cpp.has_header('doctest/doctest.h'), 'doctest is missing')
source_root = '-DOFFSTEP_SOURCE_ROOT="@0@"'.format(meson.project_source_root())
# Instrumenting the tests' own arithmetic would take most of the time. The sanitizers still see what
# they copy, allocate and lock.
plain = get_option('b_sanitize') != 'none' ? ['-fno-sanitize=all'] : []
quiet = {'build_by_default': false, 'include_directories': includes,
         'cpp_args': [source_root, plain],
         'override_options': ['optimization=1', 'unity=on', 'unity_size=8']}
doctest_main = static_library('doctest_main', 'cpp/main.cpp', kwargs: quiet)

# tools/dev fuzz links this with libFuzzer. Here it is only compiled, so that it cannot rot.
fuzzer = static_library('fuzzer', 'fuzz/load_fuzzer.cpp', kwargs: quiet)

programs = [
  fuzzer,
  executable('unit_tests', 'cpp/kernels_test.cpp', 'cpp/rounding_test.cpp',
             'cpp/planning_test.cpp', 'cpp/host_test.cpp', 'cpp/slices_test.cpp',
             'cpp/manifest_test.cpp', 'cpp/int8_kernels_test.cpp',
             dependencies: engine, link_whole: doctest_main, kwargs: quiet),
  executable('language_model', '../docs/examples/language_model.c',
             dependencies: [offstep, cpp.find_library('m')], c_args: '-pedantic-errors',
             build_by_default: false),
]

mpi = dependency('mpi', language: 'c', required: false, include_type: 'system')
if mpi.found() and not meson.is_cross_build()
  programs += executable('language_model_mpi', '../docs/examples/language_model_mpi.c',
                         dependencies: [offstep, mpi, cpp.find_library('m')], build_by_default: false)
endif

if get_option('cuda')
  # Named like the driver, so that programs linked to it hand it to offstep's dlopen.
  cuda_double = shared_library('cuda',
    'cuda_double/capture.cpp', 'cuda_double/contexts.cpp',
    'cuda_double/memory.cpp', 'cuda_double/streams.cpp',
    soversion: '1', dependencies: [cuda_header, dependency('threads')], kwargs: quiet)
  nccl_double = shared_library('nccl', 'cuda_double/nccl.cpp', soversion: '2',
    link_with: cuda_double, dependencies: cuda_header, kwargs: quiet)
  on_cuda = declare_dependency(link_with: cuda_double,
                               dependencies: [hooks, cuda_header, dependency('threads')])
  caller = static_library('caller', 'cpp/caller.cpp', dependencies: on_cuda, kwargs: quiet)
  trainer = static_library('trainer', 'cpp/trainer.cpp', 'cpp/world.cpp', dependencies: on_cuda, kwargs: quiet)
  api_cases = static_library('api_cases',
    'cpp/step_test.cpp', 'cpp/sums_test.cpp', 'cpp/races_test.cpp', 'cpp/bad_input_test.cpp',
    'cpp/ranks_test.cpp', 'cpp/checkpoint_test.cpp', 'cpp/hooks_test.cpp',
    dependencies: on_cuda, kwargs: quiet)
  with_trainer = quiet + {'dependencies': on_cuda, 'link_with': [trainer, caller]}

  programs += executable('pipeline_tests', 'cpp/double_main.cpp', 'cpp/double_test.cpp',
                         'cpp/nccl_double_test.cpp', link_whole: api_cases,
                         kwargs: with_trainer + {'link_with': [trainer, caller, nccl_double]})
  if get_option('b_sanitize') == 'none'
    programs += [
      # Uses only what a real driver has.
      executable('driver_tests', 'cpp/driver_main.cpp', link_whole: api_cases, kwargs: with_trainer),
      executable('disk_tests', 'cpp/disk_faults_test.cpp', link_whole: doctest_main,
                 export_dynamic: true, kwargs: with_trainer),
      executable('allocation_tests', 'cpp/allocation_test.cpp', link_whole: doctest_main,
                 kwargs: with_trainer),
    ]
  endif
endif
alias_target('tests', programs)
