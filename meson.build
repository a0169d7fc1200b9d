project('offstep', 'c', 'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0',
  default_options: ['cpp_std=c++20', 'c_std=c99', 'buildtype=release', 'warning_level=2'])

cpp = meson.get_compiler('cpp')
python = import('python').find_installation()

# Contraction would make results differ from one instruction set to the next.
add_project_arguments('-ffp-contract=off', '-DOFFSTEP_VERSION="@0@"'.format(meson.project_version()),
                      language: 'cpp')
includes = include_directories('.', 'lib/include')

highway = dependency('libhwy', version: '>=1.0.3', include_type: 'system')
hwloc = dependency('hwloc', version: '>=2.0', include_type: 'system', required: false)
if not hwloc.found()
  # conda-forge's hwloc.pc requires the development files of libxml2, which linking does not need.
  hwloc = cpp.find_library('hwloc', has_headers: 'hwloc.h')
endif
libraries = [
  highway,
  dependency('tbb', version: '>=2021.5', include_type: 'system'),
  hwloc,
  dependency('threads'),
  cpp.find_library('dl', required: false),
]
foreach header, package : {'boost/lockfree/queue.hpp': 'Boost', 'CLI/CLI.hpp': 'CLI11',
                           'nlohmann/json.hpp': 'nlohmann-json', 'xxhash.h': 'xxHash'}
  assert(cpp.has_header(header), package + ' is missing; README.md lists the packages to install')
endforeach

subdir('simd')
subdir('gpu')
subdir('lib')
subdir('tools/offload-bench')
if get_option('tests')
  subdir('test')
  subdir('bench')
endif
