"""A GPU that is made of the CPU, under the unmodified CUDA build of PyTorch.

Memory, streams, events and copies are PyTorch's own code, running on stand-ins for NVIDIA's
libraries. Each CUDA kernel is replaced by the CPU's, which runs later, on its stream's thread.
`tools/dev sim` turns it on, tests steer it through `simgpu.control`, and docs/simulator.md says
what it can show.
"""
