"""The simulated GPU itself: it is asynchronous, it enforces the driver's rules, and it refuses
what it lacks."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from commands import ROOT, attempt
from gpus import require_no_violations, stall
from ranks import EVERY_GPU, World, on_ranks
from simgpu import control, versions
from support import noise, python

DEV = ROOT / "tools/dev"
in_its_own_process = on_ranks(World("cuda", "auto", 1))  # as an error outlasts its call


def test_a_missing_wait_reads_stale_bytes():
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        stall()
        x.add_(1)
    assert x.clone().tolist() == [0] * 4
    torch.cuda.current_stream().wait_stream(side)
    assert x.clone().tolist() == [1] * 4


def test_memory_that_is_freed_under_another_streams_kernel_is_overwritten():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        stall()
        copy = x.clone()
    address = x.data_ptr()
    del x
    others = [torch.full((4,), 2.0, device="cuda")]
    while others[-1].data_ptr() != address:
        others.append(torch.full((4,), 2.0, device="cuda"))
    torch.cuda.synchronize()
    assert copy.tolist() == [2] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_computes_what_it_does_on_the_cpu(dtype):
    results = []
    for device in ("cpu", "cuda:1"):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0).to(device, dtype)
        output = model(noise((5, 3, 16), 0).to(device, dtype))
        (output * noise((16,), 1).to(device)).sum().backward()
        results.append([x.float().cpu() for x in (output, *(p.grad for p in model.parameters()))])
    margin = 1e-5 if dtype == torch.float32 else 0.05
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= margin * expected.norm()


@pytest.mark.parametrize(
    ("kernel", "moved_bytes"),
    [
        (lambda x, y: x + y, 4000 + 4000 + 4000),
        (lambda x, y: x.add_(y), 2 * 4000 + 4000),
        (lambda x, y: x.copy_(y), 4000 + 4000),
        (lambda x, y: x.zero_(), 4000),
        (lambda x, y: x.sum(), 4000 + 4),
        (lambda x, y: x * y[:1].expand(1000), 4000 + 4 + 4000),
        (lambda x, y: torch._foreach_mul_([x, y], 2), 2 * 2 * 4000),
    ],
)
def test_a_timed_kernel_is_charged_for_what_it_reads_and_writes(kernel, moved_bytes):
    x, y = torch.ones(2, 1000, device="cuda")
    before = control.kernel_seconds()
    with control.settings(gpu_gbps=1):
        kernel(x, y)
    assert control.kernel_seconds() - before == pytest.approx(moved_bytes / 1e9)


def test_the_clock_runs_while_a_timed_kernel_makes_the_host_wait():
    x = torch.ones(4, device="cuda")
    with control.settings(gpu_gbps=1):
        stall()
        assert torch.equal(x + x, 2 * x)


def test_copies_are_charged_to_the_hosts_memory_only_if_they_cross_the_link():
    before = control.host_bytes()
    with control.settings(host_gbps=1):
        assert torch.ones(1000).cuda().clone().cpu().sum() == 1000
    assert control.host_bytes() - before == 2 * 4000


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_the_host_cannot_touch_device_memory():
    script = "import ctypes, torch; ctypes.string_at(torch.ones(4, device='cuda').data_ptr(), 4)"
    assert attempt(sys.executable, "-c", script).returncode == -11


def test_memory_is_limited_at_any_moment_and_not_over_a_life():
    script = """
        import torch
        for _ in range(10):
            torch.empty(60_000_000_000, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
        try:
            torch.empty(70_000_000_000, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            print("refused")
    """
    assert python(script, SIMGPU_MEMORY_GB="64") == "refused\n"


@in_its_own_process
def test_a_kernel_that_fails_later_fails_the_test(world):
    torch.ones(3, device="cuda").gather(0, torch.tensor([5], device="cuda"))
    with pytest.raises(AssertionError, match="out of bounds"):
        require_no_violations()


def pin_during_a_collective():
    stall()
    dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
    memory = torch.empty(1 << 16)
    torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


@on_ranks(EVERY_GPU)
def test_a_broken_rule_fails_the_test(world):
    pin_during_a_collective()
    with pytest.raises(AssertionError, match="pinning while a collective is in flight"):
        require_no_violations()


def test_a_broken_rule_that_nobody_asks_about_fails_the_process():
    script = "import torch; torch.ones(3).cuda().gather(0, torch.tensor([5]).cuda())"
    done = attempt(sys.executable, "-c", script)
    assert done.returncode == 70
    assert "out of bounds" in done.stderr


@pytest.mark.parametrize(
    ("library", "function"),
    [
        ("libcudart.so.13", "cudaMallocManaged"),
        ("libcuda.so.1", "cuModuleLoadData"),
        ("libnccl.so.2", "ncclMemAlloc"),
    ],
)
def test_a_call_that_is_not_simulated_fails_by_name(library, function):
    script = f"import ctypes; print(ctypes.CDLL('{library}').{function}(None, None, None))"
    done = attempt(sys.executable, "-c", script)
    assert int(done.stdout) != 0
    assert f"{function} is not simulated" in done.stderr


def test_a_product_may_have_a_wider_type_than_its_factors():
    x = torch.tensor([[1, 2**-5]], device="cuda", dtype=torch.bfloat16)
    assert torch.mm(x, x.T, out_dtype=torch.float32).item() == 1 + 2**-10
    total = torch.ones(1, 1, device="cuda")
    torch.addmm(total, x, x.T, out_dtype=torch.float32, beta=2, out=total)
    assert total.item() == 3 + 2**-10


def test_a_kernel_that_is_not_simulated_is_refused_by_name():
    x = torch.ones(1, 4, 2, 8, device="cuda", dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match="_efficient_attention_forward is not simulated"):
        torch.ops.aten._efficient_attention_forward(x, x, x, None, None, None, None, None, 0, 0)


def test_sparse_tensors_and_the_cuda_profiler_are_refused_by_name():
    x = torch.ones(4, 4, device="cuda")
    with pytest.raises(NotImplementedError, match="sparse_coo"):
        x.to_sparse()
    with pytest.raises(NotImplementedError, match="CUPTI"), torch.profiler.profile():
        pass
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        x @ x
    assert "aten::mm" in {event.name for event in profile.events()}


def test_another_build_of_pytorch_is_refused_by_name(tmp_path):
    (tmp_path / "version.py").write_text("__version__ = '2.4.1+cpu'\ncuda = None")
    with pytest.raises(ImportError, match=r"this is PyTorch 2\.4\.1\+cpu built without CUDA"):
        versions.require_supported_torch(str(tmp_path / "__init__.py"))


@pytest.mark.parametrize(("name", "value"), [("SIMGPU_DELAY", "5"), ("SIMGPU_LINK_GBPS", "fast")])
def test_a_bad_setting_is_named(name, value):
    done = attempt(sys.executable, "-c", "import torch; torch.ones(1).cuda()", **{name: value})
    assert done.returncode == 2
    assert name in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [([], "usage"), (["--gpus"], "--gpus takes"), (["--gpus", "0", "true"], "--gpus takes")],
)
def test_a_bad_command_line_is_named(words, cause):
    done = attempt(DEV, "sim", *words)
    assert done.returncode != 0
    assert cause in done.stderr
