benchmarks = [shared_module('roof', 'roof_module.cpp', dependencies: roof, build_by_default: false)]
benchmarks += executable('roofline', 'roofline.cpp', dependencies: roof, build_by_default: false)
foreach name : ['passes', 'values']
  benchmarks += executable(name, name + '.cpp', dependencies: engine, build_by_default: false)
endforeach
if get_option('cuda')
  benchmarks += executable('overlap', 'overlap.cpp', include_directories: includes,
                           dependencies: on_cuda, link_with: caller, build_by_default: false)

  # The shipped library's own objects, with metered.cpp in front of each kernel that a step runs.
  # If a kernel's signature changes, this fails to link: nm gives its new name.
  kernels = {
    'ADAMW': '5adamwERKNS0_6TargetERKNS0_11StepScalarsERKNS0_11UpdateSpansENS0_11NoiseSourceE',
    'ACCUMULATE': '10accumulateERKNS0_6TargetERKNS0_8SumSpansEfNS0_11NoiseSourceE',
    'SUM_SQUARES': '11sum_squaresERKNS0_6TargetENS0_6FormatEPKSt4bytel',
  }
  symbols = []
  wraps = []
  foreach name, mangled : kernels
    symbols += '-D@0@_SYMBOL="_ZN7offstep4simd@1@"'.format(name, mangled)
    wraps += '-Wl,--wrap=_ZN7offstep4simd' + mangled
  endforeach
  benchmarks += shared_library('offstep_metered', 'metered.cpp',
    objects: offstep_library.extract_all_objects(recursive: false),
    dependencies: engine, link_with: cuda_double, cpp_args: symbols,
    link_args: [wraps, '-Wl,--version-script=' + exports, '-Wl,-z,nodelete'],
    build_by_default: false)
endif
alias_target('benchmarks', benchmarks)
