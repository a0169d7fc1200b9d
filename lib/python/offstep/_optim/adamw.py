"""The public optimizer."""

from __future__ import annotations

import contextlib
import inspect
import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.distributed.algorithms.join import Joinable, JoinHook

from offstep._dist.groups import reachable_device, require_shardable, start_from_rank_0
from offstep._native.engine import Engine
from offstep._optim import checkpoints
from offstep._optim.join import Follower
from offstep._optim.runtime import Runtime
from offstep._optim.session import Binder, outside_autograd
from offstep._options import Options, norm_limit
from offstep._params.checks import require_floating
from offstep._params.index import Roster, name_of
from offstep._state.adamw import require_loadable
from offstep._state.consolidate import gather_state
from offstep._torch import cuda

_DECOUPLED = "decoupled_weight_decay"


class AdamW(torch.optim.Optimizer, Joinable):
    """torch.optim.AdamW, with its state in host memory and its step on the CPU.

    The first seven arguments are torch's; `foreach` and `fused` are accepted and have no effect,
    and `capturable` and `differentiable` must be False.

    Args:
        master_weights: Keep bf16 weights to fp32 precision, and do not round them stochastically.
        moments: "bf16", "fp32" or "int8". By default, each parameter's type; always fp32 for fp16.
        max_grad_norm: Clip every step by the global 2-norm.
        skip_nonfinite: Skip a step whose gradients are not all finite. Default: when clipping.
        offload_gradients: Move each gradient to the host during backward, and sum it there.
        step_in_backward: Offload gradients, and step each tensor as its own arrives.
        transfer: "auto" streams GPU tensors and updates host tensors in place; "stream" streams
            both; "in_place" refuses GPU tensors.
        process_group: Its ranks each hold and step a slice of the state, and start from rank 0's
            weights. Not needed for parameters that FSDP2 has sharded.
        reduce_gradients: Average the gradients over that group. False if DDP has done it.
        threads: By default OFFSTEP_THREADS, or else one for each core that the process may use.
        bucket_bytes: The size of the pieces that are copied and stepped. Default: 16 MiB.
        seed: Seeds stochastic rounding. Unless it is 0, it is kept in each parameter group.
    """

    # GradScaler then leaves unscaling and skipping to step().
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        master_weights: bool = False,
        moments: str | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        offload_gradients: bool = False,
        step_in_backward: bool = False,
        transfer: str = "auto",
        process_group: Any = None,
        reduce_gradients: bool = True,
        threads: int | None = None,
        bucket_bytes: int | None = None,
        seed: int = 0,
    ) -> None:
        if capturable or differentiable:
            name = "capturable" if capturable else "differentiable"
            raise ValueError(f"offstep: {name} must be False, since the step runs outside torch")
        self._options = Options(
            master_weights=master_weights,
            moments=moments,
            max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite,
            offload_gradients=offload_gradients,
            step_in_backward=step_in_backward,
            transfer=transfer,
            reduce_gradients=reduce_gradients,
            threads=threads,
            bucket_bytes=bucket_bytes,
        )
        if process_group is not None:
            require_shardable(process_group, self._options)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            # With just torch's keys, torch.distributed.checkpoint can move a run between the two.
            "foreach": foreach,
            "capturable": False,
            "differentiable": False,
            "fused": fused,
        }
        if _DECOUPLED in inspect.signature(torch.optim.Adam).parameters:
            defaults[_DECOUPLED] = True
        if seed != 0:
            defaults["seed"] = seed
        super().__init__(params, defaults)
        self._validate_groups()
        self._start(process_group)
        self._share_weights(self.param_groups)

    def _start(self, process_group: Any) -> None:
        Joinable.__init__(self)
        self._owner = id(self)
        self._binder = Binder(self, self._options, process_group)
        self._runtime = Runtime(self._binder)
        self._binder.look_at_parameters()

    def _restart(self, options: Options, process_group: Any) -> None:
        """For integrations, which learn these late. The state is kept."""
        if process_group is not None:
            require_shardable(process_group, options)
        if binder := self.__dict__.get("_binder"):
            if (options, process_group) == (self._options, binder.process_group):
                return
            binder.int8_copies.write_back()
            binder.close()
        self._options = options
        self._start(process_group)

    def _share_weights(self, groups: list[dict[str, Any]]) -> None:
        if self._binder.process_group is None:
            return
        if self._options.step_in_backward and self._runtime.gathers_weights():
            raise ValueError(
                "offstep: step_in_backward cannot step gradients that the ranks must first reduce. "
                "Use offload_gradients=True, or shard the model with FSDP2"
            )
        roster = Roster()
        roster.refresh(self.param_groups)
        first = len(self.param_groups) - len(groups)
        places = [place for place in roster.places.values() if place.group >= first]
        with outside_autograd():
            start_from_rank_0([(p.name, p.param) for p in places], self._binder.process_group)

    def _validate_groups(self) -> None:
        for index, group in enumerate(self.param_groups):
            for position, param in enumerate(group["params"]):
                require_floating(param, name_of(group, index, position))
        # An engine with no tensors takes no memory. It is not kept, as the process may yet fork.
        with contextlib.closing(Engine(self._options)) as engine:
            engine.set_groups(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_runtime"):
            try:
                self._validate_groups()
                self._share_weights(self.param_groups[-1:])
            except BaseException:
                self.param_groups.pop()
                raise
            self._binder.look_at_parameters()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps every parameter that has a gradient, and returns what the closure returned."""
        return self._step(closure)

    # torch runs its hooks around the step() of each class, so a subclass's calls this instead.
    @_disable_dynamo
    def _step(self, closure: Callable[[], Any] | None, factor: float = 1.0) -> Any:
        loss, grad_scale = None, getattr(self, "grad_scale", None)
        try:
            self._binder.refuse_capture("step()")
            if not self.state and _called_by_torchs_helper():
                # It steps on zeros to see the state's layout, which must not count.
                return self._runtime.make_entries()
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            if hasattr(self, "found_inf"):
                self._require_agreeing_scalers()
            self._runtime.step(
                gradient_scale=factor if grad_scale is None else factor / float(grad_scale),
                found_inf=bool(getattr(self, "found_inf", False)),
            )
        except BaseException:
            # GradScaler removes these only after a step that returns.
            for name in ("grad_scale", "found_inf"):
                self.__dict__.pop(name, None)
            raise
        return loss

    def _require_agreeing_scalers(self) -> None:
        options = self._options
        if options.reduce_gradients and not options.offloads and self._runtime.gathers_weights():
            raise RuntimeError(
                "offstep: GradScaler would see each rank's gradients before they are reduced, so "
                "the ranks' scales would drift apart. Use offload_gradients=True, or DDP with "
                "reduce_gradients=False"
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._runtime.forget_limit()
        self._binder.look_at_parameters()

    @_disable_dynamo
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Returns the global 2-norm, and clips the next step to `max_norm`. `.grad` is unchanged.

        Of several limits, `max_grad_norm` among them, the smallest wins. Infinity only measures.
        """
        self._binder.refuse_capture("clip_grad_norm_()")
        norm = self._runtime.clip_next_step(norm_limit("max_norm", max_norm))
        params = (param for group in self.param_groups for param in group["params"])
        device = next((param.device for param in params if param.grad is not None), "cpu")
        return torch.tensor(norm, dtype=torch.float32, device=device)

    def overlap_forward(self, model: torch.nn.Module) -> None:
        """From now on step() does not wait for the update; each module waits for its own."""
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"offstep: model must be a torch.nn.Module, not {type(model).__name__}")
        ours = {id(param) for group in self.param_groups for param in group["params"]}
        if ours.isdisjoint(map(id, model.parameters())):
            raise ValueError("offstep: this model has none of the optimizer's parameters")
        self._runtime.overlap_forward(model)

    def wait(self) -> None:
        """Waits for an overlapped step to end."""
        self._binder.wait()
        if self._binder.binding and not cuda.is_capturing():
            self._binder.binding.finish_checksums()

    def state_dict(self) -> dict[str, Any]:
        """torch.optim.AdamW's layout. The tensors are views of the live state, in host memory.

        With a process group they are what consolidate_state_dict() has just gathered. int8 moments
        come as bf16 copies, whose edits count until training goes on.
        """
        self._runtime.make_state_readable()
        binding, gathered = self._binder.binding, self._runtime.gathered
        # torch's helpers are collective, and need every rank's answer to be of one kind.
        if gathered is None or not self.state or _called_by_torchs_helper():
            parts = binding.state.parts.values() if binding else ()
            if any(self.state.values()) and any(part.is_flat for part in parts):
                raise RuntimeError(
                    "offstep: this rank holds only a slice of the state, and the rest has not been "
                    "gathered here since the last step. Call save() on every rank; or call "
                    "consolidate_state_dict(to=rank) on every rank, and then state_dict() on that"
                )
            # Another optimizer would step an int8 moment in place, and round it with a bias.
            gathered = (
                {
                    param: {key: self._binder.int8_copies.of(value) for key, value in entry.items()}
                    for param, entry in self.state.items()
                }
                if self._options.moments == "int8"
                else self.state
            )
        live, self.state = self.state, defaultdict(dict, gathered)
        try:
            return super().state_dict()
        finally:
            self.state = live

    def consolidate_state_dict(self, to: int = 0) -> None:
        """On every rank: gathers the state, so that rank `to` can call state_dict()."""
        self._binder.refuse_in_join("consolidate_state_dict")
        self._runtime.gathered = None
        binding = self._binder.bind(self.param_groups, self.state, lambda _: False, True)
        if binding.collectives:
            if not (isinstance(to, int) and 0 <= to < binding.collectives.size):
                raise ValueError(
                    f"offstep: to must be a rank from 0 to {binding.collectives.size - 1}, "
                    f"not {to!r}"
                )
            with outside_autograd():
                self._runtime.gathered = gather_state(binding, self.state, to)

    def save(self, path: str | os.PathLike[str]) -> None:
        """On every rank: writes the state and hyperparameters to a folder, all or nothing."""
        checkpoints.save(self._binder, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """On every rank: reads what save() wrote, on any number of ranks, or changes nothing."""
        self._runtime.before_load()
        checkpoints.load(self._binder, path)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For torch.distributed.algorithms.Join. Takes DDP's `divide_by_initial_world_size`."""
        return Follower(self, self._runtime, not kwargs.get("divide_by_initial_world_size", True))

    @property
    def join_device(self) -> torch.device:
        params = (param for group in self.param_groups for param in group["params"])
        return reachable_device(self.join_process_group, params)

    @property
    def join_process_group(self) -> Any:
        return self._binder.process_group

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in a state dict of this class or of torch.optim.AdamW, or changes nothing."""
        entries: dict[Tensor, Any] = {}

        def check(_: Any, loaded: dict[str, Any]) -> dict[str, Any]:
            groups = self._groups_from(loaded)
            entries.update(_entries_from(loaded, groups))
            self._runtime.before_load()
            self._binder.bind(groups, entries, lambda _: False)
            if entries:
                self._binder.replicas.doubt_weights()
            # torch would cast the state to the parameters' type, and move it to their device.
            saved = [
                {**group, "params": old["params"]}
                for group, old in zip(groups, loaded["param_groups"], strict=True)
            ]
            return {"state": {}, "param_groups": saved}

        def install(_: Any) -> None:
            self.state.update(entries)

        # As hooks, so that they run between the caller's own.
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _groups_from(self, loaded: Mapping[str, Any]) -> list[dict[str, Any]]:
        if "offstep" in loaded:
            raise ValueError(
                f"offstep: this state dict only stands for the folder {loaded['offstep']}, which "
                "is missing or was not read. Resume with offstep.attach(), or pass it to load()"
            )
        if not {"state", "param_groups"} <= loaded.keys():
            raise ValueError("offstep: an optimizer's state dict has 'state' and 'param_groups'")
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in loaded["param_groups"]]
        if sizes != saved_sizes:
            raise ValueError(
                f"offstep: the state dict's parameter groups have sizes {saved_sizes}, "
                f"but this optimizer's have {sizes}"
            )
        groups = []
        for index, (live, saved) in enumerate(
            zip(self.param_groups, loaded["param_groups"], strict=True)
        ):
            _require_same_decay(saved, live, index)
            kept = {key: live[key] for key in (*self.defaults, "param_names") if key in live}
            group = {**kept, **saved, "params": live["params"]}
            if _DECOUPLED in live or _DECOUPLED in saved:
                group[_DECOUPLED] = live.get(_DECOUPLED, True)
            groups.append(group)
        return groups

    def stats(self) -> dict[str, Any]:
        """Memory, traffic, and the last step's norm and times. docs/python.md lists the keys."""
        return self._runtime.stats()

    def close(self) -> None:
        """Frees memory, threads and hooks. A state dict taken earlier stays valid."""
        self._binder.close()
        self._runtime.gathered = None
        self.state = defaultdict(dict)

    def __del__(self) -> None:
        # A wrapper that subclasses this and forwards attributes, as Lightning's does, owns nothing.
        if self.__dict__.get("_owner") == id(self) and "_binder" in self.__dict__:
            self._binder.close()

    def __getstate__(self) -> dict[str, Any]:
        if self._binder.process_group is not None:
            raise TypeError(
                "offstep: an optimizer with a process_group cannot be copied or pickled"
            )
        self._runtime.make_state_readable()
        return {**super().__getstate__(), "_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_runtime"):
            self._start(None)


def _called_by_torchs_helper() -> bool:
    return any(
        frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def _require_same_decay(saved: Mapping[str, Any], live: Mapping[str, Any], index: int) -> None:
    decoupled = live.get(_DECOUPLED, True)
    if saved.get(_DECOUPLED, decoupled) != decoupled and saved.get("weight_decay"):
        raise ValueError(
            f"offstep: parameter group {index} was saved with {_DECOUPLED}={not decoupled}, but "
            f"here it is {decoupled}. Adam's L2 decay and AdamW's are applied differently"
        )


def _entries_from(loaded: Mapping[str, Any], groups: list[dict[str, Any]]) -> dict[Tensor, Any]:
    roster = Roster()
    roster.refresh(groups)
    params = {
        key: param
        for saved, group in zip(loaded["param_groups"], groups, strict=True)
        for key, param in zip(saved["params"], group["params"], strict=True)
    }
    entries = {}
    for key, entry in loaded["state"].items():
        if key not in params:
            raise ValueError(f"offstep: the state dict has state for {key!r}, which is in no group")
        require_loadable(entry, roster.places[id(params[key])])
        if entry:
            entries[params[key]] = dict(entry)
    return entries
