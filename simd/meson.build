simd_library = static_library('simd', 'kernels.cpp', 'targets.cpp',
  include_directories: includes, dependencies: highway, gnu_symbol_visibility: 'hidden')
simd = declare_dependency(link_with: simd_library, include_directories: includes,
                          dependencies: highway)
