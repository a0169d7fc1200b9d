# Instrumented kernels take minutes to compile, and every target has the same source.
sanitized = get_option('b_sanitize') != 'none'
optimization = []
if sanitized
  optimization = ['optimization=1']
elif meson.is_cross_build()
  # The emulated tests build all else unoptimized, but must see the kernels as they ship.
  optimization = ['optimization=3']
endif
simd_library = static_library('simd', 'int8.cpp', 'kernels.cpp', 'targets.cpp',
  cpp_args: sanitized ? ['-DOFFSTEP_FEW_TARGETS', '-fno-sanitize-address-use-after-scope',
                         '-fno-sanitize=null,alignment,pointer-overflow,object-size'] : [],
  override_options: optimization,
  include_directories: includes, dependencies: highway, gnu_symbol_visibility: 'hidden')
simd = declare_dependency(link_with: simd_library, include_directories: includes,
                          dependencies: highway)
