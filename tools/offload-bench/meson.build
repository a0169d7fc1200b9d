roof = declare_dependency(
  link_with: static_library('roof', 'roof.cpp', dependencies: engine), dependencies: engine)
# What is timed is in the libraries. CLI11 and the JSON library are slow to compile.
offload_bench = executable('offload-bench',
  'advice.cpp', 'forecast.cpp', 'iteration.cpp', 'main.cpp', 'memory.cpp', 'model_files.cpp',
  'muon.cpp', 'parameters.cpp', 'plan.cpp', 'plan_report.cpp', 'shape.cpp', 'step.cpp', 'tune.cpp',
  'weight_files.cpp', 'workload.cpp',
  override_options: ['optimization=1', 'unity=on', 'unity_size=16'], dependencies: roof, install: true)
