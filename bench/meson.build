benchmarks = [shared_module('roof', 'roof_module.cpp', dependencies: roof, build_by_default: false)]
if get_option('cuda')
  benchmarks += executable('overlap', 'overlap.cpp', include_directories: includes,
                           dependencies: on_cuda, link_with: caller, build_by_default: false)
endif
alias_target('benchmarks', benchmarks)
