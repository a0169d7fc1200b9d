# oneTBB's binary is not built for ThreadSanitizer, which would therefore see races in its headers.
arena_library = static_library('arena', 'host/arena.cpp',
  cpp_args: get_option('b_sanitize') == 'thread' ? ['-fno-sanitize=thread'] : [],
  include_directories: includes, dependencies: libraries, gnu_symbol_visibility: 'hidden')

# An object of its own, which the tests replace with copies that each lack one wait.
copy_engine_library = static_library('copy_engine', 'pipeline/copy_engine.cpp',
  include_directories: includes, dependencies: libraries, gnu_symbol_visibility: 'hidden')

# Most of a file's time goes on its headers, so several are compiled as one.
engine_library = static_library('engine',
  'checkpoint/checksum.cpp',
  'checkpoint/convert.cpp',
  'checkpoint/file.cpp',
  'checkpoint/load.cpp',
  'checkpoint/manifest.cpp',
  'checkpoint/save.cpp',
  'checkpoint/shard.cpp',
  'device/host_device.cpp',
  'device/wait_meter.cpp',
  'engine/backward.cpp',
  'engine/engine.cpp', 'engine/external.cpp',
  'engine/in_backward.cpp',
  'engine/persist.cpp',
  'engine/registry.cpp',
  'engine/step.cpp',
  'host/headroom.cpp',
  'host/limits.cpp',
  'host/pool.cpp',
  'host/share.cpp',
  'host/slab.cpp',
  'host/topology.cpp',
  'paging/host_pins.cpp',
  'paging/pager.cpp',
  'paging/room.cpp',
  'paging/stall_meter.cpp',
  'paging/use_order.cpp',
  'paging/weights.cpp',
  'pipeline/memory.cpp',
  'pipeline/pipeline.cpp',
  'pipeline/progress.cpp',
  'pipeline/scheduler.cpp',
  'pipeline/slowdown.cpp',
  'pipeline/tensor.cpp',
  'pipeline/trace.cpp',
  'pipeline/work.cpp',
  'plan/budget.cpp',
  'plan/hyperparameters.cpp',
  'plan/layout.cpp',
  'plan/paged.cpp',
  'plan/placement.cpp',
  'plan/precision.cpp',
  'plan/running_clip.cpp',
  'plan/slices.cpp',
  'ranks/comm_stream.cpp',
  'ranks/rank_group.cpp',
  'zero/exchange.cpp',
  'zero/reducer.cpp',
  'zero/replicated_settings.cpp',
  'zero/setup.cpp',
  'zero/training.cpp',
  link_whole: copy_engine_library, override_options: ['unity=on', 'unity_size=13'],
  include_directories: includes, dependencies: libraries, gnu_symbol_visibility: 'hidden')
engine = declare_dependency(link_with: [engine_library, arena_library, gpu_library],
                            dependencies: [simd, libraries])

# A wheel holds no symbolic links, so its copy of the library has no version in its name.
# An optimizer that was not destroyed still has threads, so the library is never unloaded.
in_wheel = get_option('python')
exports = meson.current_source_dir() / 'capi/exports.map'
offstep_library = shared_library('offstep',
  'capi/offstep.cpp', 'capi/open.cpp', 'capi/pager.cpp', 'capi/private.cpp',
  'capi/structs.cpp',
  dependencies: engine, gnu_symbol_visibility: 'hidden',
  link_args: ['-Wl,--version-script=' + exports, '-Wl,-z,nodelete'], link_depends: exports,
  kwargs: in_wheel ? {} : {'version': meson.project_version(), 'soversion': '0'},
  install: true)
offstep = declare_dependency(link_with: offstep_library,
                             include_directories: include_directories('include'))

hooks_library = shared_library('offstep_hooks', 'hooks/hooks.cpp', 'hooks/environment.cpp',
  dependencies: offstep, include_directories: includes, gnu_symbol_visibility: 'hidden',
  link_args: '-Wl,--version-script=' + exports, link_depends: exports,
  version: meson.project_version(), soversion: '0', install: not in_wheel, install_rpath: '$ORIGIN')
hooks = declare_dependency(link_with: hooks_library, dependencies: offstep)

if in_wheel
  foreach package : ['python/offstep', 'python/_offstep_launch']
    install_subdir(package, install_dir: python.get_install_dir(pure: true),
                   exclude_directories: ['__pycache__'], install_tag: 'python-runtime')
  endforeach
  python.install_sources('python/offstep-launch.pth', pure: true)
else
  install_headers('include/offstep/offstep.h', 'include/offstep/hooks.h',
                  'include/offstep/pager.h', subdir: 'offstep')
  pkgconfig = import('pkgconfig')
  pkgconfig.generate(name: 'offstep', libraries: ['-L${libdir}', '-loffstep'],
                     description: 'AdamW on the CPU, for tensors in host or GPU memory')
  pkgconfig.generate(name: 'offstep-hooks', libraries: ['-L${libdir}', '-loffstep_hooks'],
                     requires: 'offstep', description: 'offstep, for C and CUDA trainers')
  foreach name : ['offstep-config.cmake', 'offstep-config-version.cmake']
    configure_file(input: 'cmake' / name + '.in', output: name,
      configuration: {'version': meson.project_version(),
                      'include': get_option('prefix') / get_option('includedir')},
      install_dir: get_option('libdir') / 'cmake/offstep')
  endforeach
endif
