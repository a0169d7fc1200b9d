# Instrumented kernels take minutes to compile, and every target has the same source.
# The emulated tests build everything else unoptimized, but must see the kernels as they ship.
sanitized = get_option('b_sanitize') != 'none'
simd_library = static_library('simd', 'int8.cpp', 'kernels.cpp', 'targets.cpp',
  cpp_args: sanitized ? ['-DOFFSTEP_FEW_TARGETS', '-fno-sanitize-address-use-after-scope',
                         '-fno-sanitize=null,alignment,pointer-overflow,object-size'] : [],
  override_options: sanitized ? ['optimization=1'] : meson.is_cross_build() ? ['optimization=3'] : [],
  include_directories: includes, dependencies: highway, gnu_symbol_visibility: 'hidden')
simd = declare_dependency(link_with: simd_library, include_directories: includes,
                          dependencies: highway)
