"""What offstep takes from PyTorch's private API. A new PyTorch release fails here first."""

import ast
import copy
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import offstep
from gpus import needs_gpus
from offstep._torch import (
    autograd,
    cuda,
    distributed,
    dtensor,
    fsdp,
    holders,
    interception,
    modules,
    optim,
    proxy,
    tensors,
)
from ranks import TWO, Net, batch, on_ranks, shard
from support import needs_locks

PACKAGE = Path(offstep.__file__).parent


def private_uses(source, only_rooted_in_torch):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.startswith("torch") and "._" in path:
                    yield path
        elif isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-1] != "_":
            owner = ast.unparse(node.value)
            is_torchs = owner.partition(".")[0] in ("torch", "dist", "nn", "Tensor")
            is_ours = owner in ("self", "cls", "super()") or node.attr == "_replace"  # a NamedTuple
            if is_torchs or not (only_rooted_in_torch or is_ours):
                yield ast.unparse(node)


def test_no_other_folder_uses_anything_private_to_pytorch():
    planted = "from torch.utils._pytree import x\ntorch._C.y\nparam._version\nself._own"
    assert len(list(private_uses(planted, False))) == 3
    found = [
        f"{path.name}: {use}"
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "_torch"
        # The integrations reach into the frameworks, and into our own optimizer.
        for use in private_uses(path.read_text(), path.parent.name in ("_dropin", "offstep"))
    ]
    assert not found


def test_a_hook_can_tell_backwards_apart_and_run_at_their_ends():
    param, events = torch.ones(2, requires_grad=True), []

    def hook(_):
        events.append(autograd.backward_id())
        autograd.at_end_of_backward(lambda: events.append(autograd.next_node_of_outer_backward()))

    handle = param.register_post_accumulate_grad_hook(hook)
    param.sum().backward()
    x = torch.ones(2, requires_grad=True)
    checkpoint(lambda x: x * param, x.exp(), use_reentrant=True).sum().backward()
    first, not_nested, second, nested = events
    assert (autograd.backward_id(), not_nested, nested.name()) == (-1, None, "ExpBackward0")
    assert 0 <= first != second
    assert autograd.is_last_gradient_hook(param, handle)
    param.register_post_accumulate_grad_hook(hook)
    assert not autograd.is_last_gradient_hook(param, handle)
    assert len(autograd.gradient_hooks(param)) == 2


def test_gradient_hooks_can_be_reconnected_after_a_swap():
    param, calls = nn.Parameter(torch.ones(2)), []
    param.register_post_accumulate_grad_hook(calls.append)
    torch.utils.swap_tensors(param, nn.Parameter(torch.zeros(2)))
    autograd.reconnect_gradient_hooks(param)
    param.sum().backward()
    assert len(calls) == 1


def test_whoever_else_holds_a_tensor_or_its_memory_shows():
    param = nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    for hold in (torch.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage):
        assert not holders.is_viewed_elsewhere(param.grad)
        held = hold(param.grad)
        assert holders.is_viewed_elsewhere(param.grad)
        del held
    for hold in (lambda x: x, lambda x: x * param):  # from Python, and from C++
        assert not holders.is_gradient_referenced_elsewhere(param)
        held = hold(param.grad)
        assert holders.is_gradient_referenced_elsewhere(param)
        del held
    assert holders.tensors_behind(param, param[0], param.detach()) == 3
    assert holders.is_viewed_elsewhere(torch.ones(2).share_memory_())
    owner = {"key": []}
    assert not holders.are_referenced_elsewhere(owner.values())
    owner["again"] = owner["key"]
    assert holders.are_referenced_elsewhere(owner.values())


def test_a_live_tensor_can_be_sent_to_python():
    class Seen(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            return torch.tensor(7.0)

    x = torch.ones(2)
    x.__class__ = Seen
    assert interception.can_intercept()
    for on, total in [(False, 2), (True, 7), (False, 2)]:
        interception.intercept(x, on)
        assert x.sum() == total


@needs_locks
def test_a_tensors_memory_can_be_locked_under_all_its_views():
    x = torch.ones(2)
    view, storage = x.view(-1), interception.lock_storage(x.untyped_storage(), "locked")
    with pytest.raises(RuntimeError, match="locked"):
        view.sum()
    interception.unlock_storage(storage)
    assert view.sum() == 2


def test_marking_a_tensor_written_counts_as_an_edit():
    param = torch.ones(2, requires_grad=True)
    loss = param.square().sum()
    autograd.mark_written([param])
    assert autograd.edit_count(param) == 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_compiled_modules_and_their_autograd_nodes_are_recognized():
    layer = nn.Linear(2, 2)
    compiled = torch.compile(layer, backend="aot_eager")
    node = compiled(torch.ones(2)).grad_fn
    assert autograd.compiled_node_classes()[type(node)] is False
    assert list(map(id, modules.own_parameters(layer))) == [id(layer.weight), id(layer.bias)]
    assert (modules.runs_as_one(compiled), modules.runs_as_one(layer)) == (True, False)
    layer.compile()
    assert modules.runs_as_one(layer)


def test_a_module_that_forwards_its_attributes_as_a_traced_one_does_has_parameters():
    class Traced(nn.Module):
        def __getattr__(self, name):
            return getattr(layer, name)

    layer, traced = nn.Linear(2, 2), Traced()
    del vars(traced)["_parameters"]
    assert len(modules.own_parameters(traced)) == 2


def test_a_function_can_be_kept_from_the_compiler():
    is_compiling = tensors.never_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + is_compiling(), backend="eager")(torch.zeros(())) == 0


class Counting:
    """The backing of a proxy that starts as 0, 1, 2 and so on."""

    memory_message = "no memory"

    def __init__(self):
        self.values = torch.arange(11.0)

    def stand_in(self):
        return self.values.to("meta")

    def load(self):
        return self.values.clone()

    def store(self, values):
        self.values = values


def test_a_tensor_with_no_storage_gets_every_operator():
    backing = Counting()
    shown = proxy.ProxyTensor(backing, torch.empty(2, 3).t(), torch.device("cpu"), 5)
    assert (shown.shape, shown.stride(), shown.storage_offset()) == ((3, 2), (1, 3), 5)
    assert copy.deepcopy(shown).sum() == pickle.loads(pickle.dumps(shown)).sum() == 45
    torch.neg(shown[0], out=shown[1])
    assert backing.values.tolist() == [0, 1, 2, 3, 4, 5, -5, 7, 8, -8, 10]
    with pytest.raises(RuntimeError, match="no memory"):
        shown.untyped_storage()


def test_clipping_can_take_a_subclass_in_one_operator():
    class Listed(proxy.ProxyTensor):
        @classmethod
        def __torch_dispatch__(cls, func, *rest, **options):
            seen.append(str(func))
            return super().__torch_dispatch__(func, *rest, **options)

    param, seen = nn.Parameter(torch.ones(11)), []
    tensors.allow_in_foreach(Listed)
    param.grad = Listed(Counting(), param, param.device)
    nn.utils.clip_grad_norm_([param], 1)
    assert "_foreach_" in seen[-1]


def test_our_kernels_can_be_hidden_from_modes_and_subclasses():
    class Refuses(TorchDispatchMode):
        def __torch_dispatch__(self, *_, **__):
            raise AssertionError

    class Intercepts(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise AssertionError

    x = torch.ones(2).as_subclass(Intercepts)
    with Refuses():
        assert tensors.unobserved(lambda: x.sum().item()) == 2


def test_operators_on_lists_and_lazy_tensors():
    targets, found_inf = [torch.zeros(2), torch.zeros(1)], torch.zeros(1)
    tensors.copy_each(targets, [torch.tensor([6.0, 8.0]), torch.tensor([torch.inf])])
    tensors.unscale_each(targets, found_inf, torch.tensor([0.5]))
    (norm,) = tensors.norm_each([targets[0].bfloat16()], 2, torch.float32)
    assert (norm, norm.dtype, found_inf) == (5, torch.float32, 1)
    lazy = [torch._neg_view(norm), torch._efficientzerotensor(2), norm]
    assert list(map(tensors.is_lazy, tensors.leaves_of({"all": lazy}))) == [True, True, False]


@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_an_optimizer_that_changes_class_keeps_its_scheduler_its_hooks_and_its_scaler():
    class Other(torch.optim.SGD):
        def step(self):
            events.append(float(self.grad_scale))

    param, events, scaler = torch.ones(1, requires_grad=True), [], torch.amp.GradScaler("cpu", 8)
    optimizer = torch.optim.SGD([param])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *_: events.append("hook"))
    optim.change_class(optimizer, Other)
    optim.set_unscales_in_step(optimizer, True)
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    scheduler.step()
    assert events == [8, "hook"]


def test_the_checkpoint_helpers_step_is_told_from_the_users():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    layer, calls = nn.Linear(1, 1), []
    optimizer = torch.optim.AdamW(layer.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append(optim.called_by_checkpoint_helper()))
    get_optimizer_state_dict(layer, optimizer)
    optimizer.step()
    assert calls == [True, False]


def test_torchs_clip_scales_every_gradient_by_one_new_tensor():
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.mul_:
                calls.append((args[1], args[1].item(), optim.called_by_torchs_clip()))
            return func(*args, **kwargs or {})

    layer, calls = nn.Linear(2, 2), []
    layer(torch.ones(2)).sum().backward()
    with Watch():
        for limit in (0.1, 0.05):
            nn.utils.clip_grad_norm_(layer.parameters(), limit, foreach=False)
        layer.bias.grad.mul_(torch.ones(()))
    factors, values, is_torchs = zip(*calls, strict=True)
    assert factors[0] is factors[1] is not factors[2] is factors[3]
    assert values[0] == values[1] != values[2] == values[3]
    assert is_torchs == (True, True, True, True, False)


@on_ranks(TWO)
def test_a_group_and_a_join_can_be_asked_about_themselves(world):
    group, cpu = dist.group.WORLD, torch.device("cpu")
    assert "cpu" in distributed.device_types(group)
    assert distributed.describe_backend(group, cpu) == (True, world.timeout_seconds)
    joinables = [nn.parallel.DistributedDataParallel(nn.Linear(1, 1)) for _ in range(2)]
    Join(joinables)
    assert list(map(distributed.is_first_in_join, joinables)) == [True, False]


@on_ranks(TWO)
def test_shards_are_unwrapped_and_wrapped_in_place_and_fsdps_gathers_are_guarded(world):
    model, awaited = shard(Net(), world.mesh()), []
    param = model.layers[0].weight
    local = dtensor.local_of(param)
    assert (dtensor.is_dtensor(param), dtensor.is_dtensor(local)) == (True, False)
    assert dtensor.local_of(dtensor.sharded_like(param, local)) is local
    pairs = dtensor.as_byte_pairs(param, torch.full_like(local, 0x0201, dtype=torch.int16))
    assert pairs.full_tensor().equal(torch.tensor([1, 2]).byte().expand(*param.shape, 2))

    guards, params = fsdp.UnshardGuards(awaited.append), list(model.parameters())
    guards.watch(model)
    model(batch(0, world.rank))
    assert list(map(id, awaited)) == list(map(id, params))
    assert not holders.is_viewed_elsewhere(local, guards.tensors_on(param))
    assert (fsdp.is_fsdp_module(model), fsdp.is_fsdp_module(model.layers)) == (True, False)


@on_ranks(TWO)
def test_the_older_fsdps_parameters_are_recognized(world):
    from torch.distributed.fsdp import FullyShardedDataParallel

    for original in (False, True):
        options = {"device_id": torch.device("cpu"), "use_orig_params": original}
        model = FullyShardedDataParallel(nn.Linear(2, 2), **options)
        assert all(map(fsdp.is_fsdp1, model.parameters()))
    assert not fsdp.is_fsdp1(nn.Linear(2, 2).weight)


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=needs_gpus())])
def test_device_memory_is_wrapped_with_no_copy_and_no_numpy(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", None)
    memory = torch.zeros(4, dtype=torch.uint8, device=device)
    cuda.bytes_at(memory.data_ptr() + 1, 2, memory.device).fill_(7)
    assert memory.tolist() == [0, 7, 7, 0]


def test_an_optimizers_own_attributes_and_step_can_be_told_from_torchs():
    param, calls = nn.Parameter(torch.ones(1)), []
    optimizer, param.grad = torch.optim.SGD([param], lr=1), torch.ones(1)
    assert not optim.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    optimizer.own = 1
    optimizer.step()
    optim.step_without_hooks(optimizer, {})
    optimizer.zero_grad()
    assert optim.has_step_hooks(optimizer)
    assert (calls, param.item()) == (["hook"], -1)
    # torch reads the second in a step on a GPU, and only its constructor sets it.
    assert optim.own_attributes(optimizer).keys() == {"own", "_warned_capturable_if_run_uncaptured"}


def test_the_check_of_forms_sees_each_difference():
    tensor = torch.zeros(2, 2)
    check = tensors.form_check([tensor])
    assert check(torch.ones(2, 2))
    others = (tensor.t(), tensor.double(), tensor[:1], tensor.to("meta"), tensor._neg_view())
    assert not any(map(check, others))
