alias_target('benchmarks',
  shared_module('roof', 'roof_module.cpp', dependencies: roof, build_by_default: false))
