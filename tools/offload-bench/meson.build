roof = declare_dependency(
  link_with: static_library('roof', 'roof.cpp', dependencies: engine), dependencies: engine)
offload_bench = executable('offload-bench', 'main.cpp', 'step.cpp', dependencies: roof, install: true)
