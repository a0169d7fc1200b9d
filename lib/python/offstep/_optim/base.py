"""The base of the public optimizers."""

import contextlib
import functools
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Joinable, JoinHook

from offstep._classes.groups import Classes
from offstep._classes.state import MixedState
from offstep._dist.groups import reachable_device, require_shardable, start_from_rank_0
from offstep._gradients import running
from offstep._native.engine import Engine
from offstep._optim import checkpoints
from offstep._optim.join import Follower
from offstep._optim.paged import options_for_paging, refuse_ranks
from offstep._optim.session import Session
from offstep._options import Options, norm_limit
from offstep._paging.moving import to_be_paged
from offstep._paging.pager import call_before_paging, is_any_of_a_paged_model
from offstep._paging.tensor import paged_weight_of
from offstep._params.checks import require_floating
from offstep._params.index import CLASS, params_in, positions_in
from offstep._state.adamw import AdamWState
from offstep._state.hyperparameters import make_savable
from offstep._state.rule import Rule
from offstep._torch import cuda
from offstep._torch.autograd import outside_autograd
from offstep._torch.dtensor import is_dtensor
from offstep._torch.optim import called_by_checkpoint_helper, set_unscales_in_step
from offstep._torch.tensors import never_compiled


class HostOptimizer(torch.optim.Optimizer, Joinable):
    """All that offstep's optimizers have in common, which is every method but the constructor."""

    _classes: Classes | None = None  # those of its groups, unless it is a plain AdamW
    _names_class = True  # in a state dict, for the groups that have the outer class

    def _set_up(
        self, params: Iterable[Any], defaults: dict[str, Any], options: Options, process_group: Any
    ) -> None:
        self._options = options
        if process_group is not None:
            require_shardable(process_group, options)
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._require_fit_for_ranks(options, process_group)
        self._validate_groups()
        if self._classes:
            self._classes.refuse_unfit(self.param_groups)
        self._start(process_group)
        self._share_weights(0)

    def _rule(self, options: Options) -> Rule:
        if self._classes is None:
            return AdamWState
        return functools.partial(MixedState, classes=self._classes, options=options)

    def _start(self, process_group: Any, coming: Collection[Tensor] | None = None) -> None:
        """`coming` has the parameters of a model that is about to be paged, which will be."""
        Joinable.__init__(self)
        self._owner, options = id(self), self._options
        params = list(params_in(self.param_groups))
        if is_paged := coming is not None or is_any_of_a_paged_model(params):
            trains_paged = any(x.requires_grad for _, x in self._paged(coming or ()))
            options = options_for_paging(options, process_group, trains_paged)
        self._session = Session(self, options, process_group, self._rule(options), is_paged)
        call_before_paging(self._before_paging)
        self._session.look_at_parameters()
        if self._options.gpu_gradient_bytes is not None and not self._session.gradients.offloads:
            warnings.warn(
                "offstep: gpu_gradient_bytes has no effect, since every gradient stays on the GPU. "
                "Pass offload_gradients=True or step_in_backward=True",
                stacklevel=4,
            )

    def _paged(self, coming: Collection[Tensor] = ()) -> list[tuple[str, Tensor]]:
        ids, positions = set(map(id, coming)), positions_in(self.param_groups).values()
        return [
            (x.name, x.param) for x in positions if id(x.param) in ids or paged_weight_of(x.param)
        ]

    def _before_paging(self, model: torch.nn.Module) -> None:
        ours, session = set(map(id, params_in(self.param_groups))), self._session
        if not session.engine.closed and not ours.isdisjoint(map(id, model.parameters())):
            coming = to_be_paged(model).values()
            refuse_ranks(self._paged(coming), session.process_group)
            self._restart(self._options, session.process_group, coming)

    def _require_fit_for_ranks(self, options: Options, process_group: Any) -> None:
        refuse_ranks(self._paged(), process_group)
        has_ranks = process_group is not None or any(map(is_dtensor, params_in(self.param_groups)))
        if has_ranks and options.clipping == "running":
            raise ValueError(
                'offstep: clipping="running" works in one process only, since the ranks would have '
                "to add up each tensor's norm before stepping it. Use offload_gradients=True, "
                "which clips exactly"
            )

    def _restart(
        self, options: Options, process_group: Any, coming: Collection[Tensor] | None = None
    ) -> None:
        """Starts a session with new options, and keeps the state. A framework knows its process
        group only after the optimizer exists."""
        if process_group is not None:
            require_shardable(process_group, options)
        self._require_fit_for_ranks(options, process_group)
        models, history = [], {}
        if session := self.__dict__.get("_session"):
            is_paged = coming is not None or is_any_of_a_paged_model(params_in(self.param_groups))
            is_same = (options, process_group) == (self._options, session.process_group)
            if is_same and (session.is_paged or not is_paged):
                return
            session.refuse_in_average("paging, or a change of options,")
            if session.gradients.with_visible_sums():
                raise RuntimeError(
                    f"offstep: {session.gradients.name}=True holds gradients, which new options "
                    "would lose. Call step() or zero_grad() first"
                )
            if models := session.overlapped_models:
                self._require_overlap(process_group)
            session.state.collect_edits()
            history = session.gradients.running.saved()
            session.close()
        self._options = options
        self._start(process_group, coming)
        self._session.gradients.running.go_on_from(history)
        for model in models:
            self._session.overlap_forward(model)

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """As in torch. Using it waits for an overlapped step."""
        if "state" not in (own := vars(self)):
            raise AttributeError("state")  # a wrapper that subclasses this forwards it
        if session := own.get("_session"):
            session.access.lend()
        return cast(defaultdict[Tensor, Any], own["state"])

    @state.setter
    def state(self, entries: defaultdict[Tensor, Any]) -> None:
        if session := vars(self).get("_session"):
            session.access.lend()
        vars(self)["state"] = entries

    def _gathers_weights(self, process_group: Any) -> bool:
        """Whether the ranks slice any tensor, so that a step must reduce and gather it."""
        plain = (x for x in params_in(self.param_groups) if x.requires_grad and not is_dtensor(x))
        return process_group is not None and next(plain, None) is not None

    def _share_weights(self, first_group: int) -> None:
        if self._session.process_group is None:
            return
        if self._options.step_in_backward and self._gathers_weights(self.join_process_group):
            raise ValueError(
                "offstep: step_in_backward cannot step gradients that the ranks must first reduce. "
                "Use offload_gradients=True, or shard the model with FSDP2"
            )
        new = (x for x in positions_in(self.param_groups).values() if x.group >= first_group)
        with outside_autograd():
            start_from_rank_0([(x.name, x.param) for x in new], self._session.process_group)

    def _validate_groups(self) -> None:
        for position in positions_in(self.param_groups).values():
            require_floating(position.param, position.name)
        # An engine with no tensors takes no memory. It is not kept, as the process may yet fork.
        with contextlib.closing(Engine(self._options.native_config())) as engine:
            engine.start()
            self._rule(self._options)(engine, dict).set_groups(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._classes is None:
            super().add_param_group(param_group)
        else:
            self._classes.add_group(self, param_group)
        if hasattr(self, "_session"):
            try:
                self._require_fit_for_ranks(self._options, self._session.process_group)
                self._validate_groups()
                self._share_weights(len(self.param_groups) - 1)
                self._restart(
                    self._options, self._session.process_group
                )  # if it is the first paged
            except BaseException:
                self.param_groups.pop()
                raise
            self._session.look_at_parameters()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps every parameter that has a gradient, and returns what the closure returned."""
        return self._step(closure)

    # torch runs its hooks around the step() of each class, so a subclass's calls this instead.
    @never_compiled
    def _step(
        self, closure: Callable[[], Any] | None, factor: float = 1.0, arguments: Any = None
    ) -> Any:
        loss, grad_scale = None, getattr(self, "grad_scale", None)
        try:
            cuda.refuse_capture("step()", params_in(self.param_groups))
            self._session.refuse_in_average("step()")
            self._session.state.device_steps.take_arguments(arguments or {})
            if not self._session.entries() and called_by_checkpoint_helper() and not self.state:
                # It steps on zeros to see the state's layout, which must not count.
                self._session.bind_for_training()
                trained = [x for x in self._session.bound.values() if x.param.requires_grad]
                return self._session.state.show_layout(trained)
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            if hasattr(self, "found_inf"):
                self._require_agreeing_scalers()
            self._session.step(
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
        reduces_in_step = self._options.reduce_gradients and not self._session.gradients.offloads
        if reduces_in_step and self._gathers_weights(self.join_process_group):
            raise RuntimeError(
                "offstep: GradScaler would see each rank's gradients before they are reduced, so "
                "the ranks' scales would drift apart. Use offload_gradients=True, or DDP with "
                "reduce_gradients=False"
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._session.gradients.has_open_step():
            warnings.warn(
                "offstep: with step_in_backward=True, the last backward has already trained the "
                "model, and zero_grad() cannot undo that. For gradients alone, use "
                "torch.autograd.grad",
                RuntimeWarning,
                stacklevel=2,
            )
        self._session.gradients.free_dropped()
        self._session.clip.drop()
        self._session.look_at_parameters()

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Backwards inside this only add to the sums. With step_in_backward, the first backward
        outside it steps each tensor from its whole sum. In other modes it has no effect."""
        return self._session.gradients.accumulating()

    def _clip_running_to(self, limit: float) -> None:
        self._session.clip_running_to(norm_limit("the clipping limit", limit))

    @never_compiled
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Returns the global 2-norm, and clips the next step to `max_norm`. `.grad` is unchanged.

        Of several limits, `max_grad_norm` among them, the smallest wins. Infinity only measures.
        With clipping="running", `max_norm` holds for the steps that follow too.
        """
        cuda.refuse_capture("clip_grad_norm_()", params_in(self.param_groups))
        if (limit := norm_limit("max_norm", max_norm)) < math.inf:
            self._options.require_clipping("clip_grad_norm_")
            if self._options.clipping == "running":
                self._session.clip_running_to(limit)
                limit = math.inf
        norm = self._session.norm()
        self._session.clip.record(params_in(self.param_groups), limit, norm)
        params = params_in(self.param_groups)
        device = next((param.device for param in params if param.grad is not None), "cpu")
        return torch.tensor(norm, dtype=torch.float32, device=device)

    def overlap_forward(self, model: torch.nn.Module) -> None:
        """From now on step() does not wait for the update; each module waits for its own."""
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"offstep: model must be a torch.nn.Module, not {type(model).__name__}")
        ours = set(map(id, params_in(self.param_groups)))
        if ours.isdisjoint(map(id, model.parameters())):
            raise ValueError("offstep: this model has none of the optimizer's parameters")
        self._require_overlap(self._session.process_group)
        self._session.overlap_forward(model)

    def _require_overlap(self, process_group: Any) -> None:
        if self._gathers_weights(process_group):
            raise ValueError(
                "offstep: with a process_group the step ends by gathering the weights, which "
                "forward cannot do, since one rank may run it alone. To overlap, shard the model "
                "with FSDP2, and leave process_group as None"
            )

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this the model has the average that ema_decay keeps. Leaving restores every bit.

        With a process group, every rank must enter it.
        """
        session, depth = self._session, self._session.averaged_depth
        if self._options.ema_decay is None:
            raise ValueError("offstep: averaged_weights() needs an optimizer with an ema_decay")
        session.refuse_in_join("averaged_weights")
        has_sums = self._options.step_in_backward and session.gradients.with_visible_sums()
        if has_sums or session.gradients.has_open_step():
            raise RuntimeError(
                "offstep: with step_in_backward=True, backward has begun a step. Call step() "
                "before averaged_weights()"
            )
        session.wait()
        session.bind(only_reads=True)
        if session.collectives and session.process_group is not None:
            session.engine.call("agree", b"averaged_weights()")
        try:
            session.averaged_depth = depth + 1
            yield from session.average.in_the_model(session.collectives)
        finally:
            session.averaged_depth = depth

    def wait(self) -> None:
        """Waits for an overlapped step to end."""
        self._session.wait()

    def state_dict(self) -> dict[str, Any]:
        """The original class's layout. The tensors are views of the live state, in host memory.

        With a process group they are what consolidate_state_dict() has just gathered. int8 moments
        come as bf16 copies, whose edits count until training goes on.
        """
        self._session.refuse_in_average("the optimizer's state_dict()")
        self._session.access.make_readable()
        state, gathered = self._session.state, self._session.consolidated
        # torch's helpers are collective, and need every rank's answer to be of one kind.
        if (
            gathered is None
            or not (self.state or state.is_divided())
            or called_by_checkpoint_helper()
        ):
            if state.is_divided():
                raise RuntimeError(
                    "offstep: this rank holds only a slice of the state, and the rest has not been "
                    "gathered here since the last step. Call save() on every rank; or call "
                    "consolidate_state_dict(to=rank) on every rank, and then state_dict() on that"
                )
            gathered = state.exported(self.state)
        own, live = vars(self._session.optimizer), self.state
        try:
            own["state"] = defaultdict(dict, {**gathered, **state.unowned_entries()})
            saved = super().state_dict()
        finally:
            own["state"] = live
        for group in saved.get("param_groups", ()):
            if not self._names_class and group.get(CLASS) is self.defaults[CLASS]:
                del group[CLASS]
            make_savable(group)
        return saved | state.saved_beside() | self._session.gradients.running.saved()

    def consolidate_state_dict(self, to: int = 0) -> None:
        """On every rank: gathers the state, so that rank `to` can call state_dict()."""
        session = self._session
        session.refuse_in_join("consolidate_state_dict")
        session.consolidated = None
        session.bind(only_reads=True)
        if ranks := session.collectives:
            if not (isinstance(to, int) and 0 <= to < ranks.size):
                raise ValueError(
                    f"offstep: to must be a rank from 0 to {ranks.size - 1}, not {to!r}"
                )
            with outside_autograd():
                session.consolidated = session.state.gather(ranks, to)

    def save(self, path: str | os.PathLike[str]) -> None:
        """On every rank: writes the state and hyperparameters to a folder, all or nothing."""
        checkpoints.save(self._session, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """On every rank: reads what save() wrote, on any number of ranks, or changes nothing."""
        checkpoints.load(self._session, path)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For torch.distributed.algorithms.Join. Takes DDP's `divide_by_initial_world_size`."""
        return Follower(self, self._session, not kwargs.get("divide_by_initial_world_size", True))

    @property
    def join_device(self) -> torch.device:
        return reachable_device(self.join_process_group, params_in(self.param_groups))

    @property
    def join_process_group(self) -> Any:
        return self._session.process_group

    @never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in a state dict of this class or of PyTorch's own, or changes nothing."""
        checkpoints.load_state_dict(self._session, self, state_dict)

    def stats(self) -> dict[str, Any]:
        """Memory, traffic, and the last step's norm and times. docs/python.md lists the keys."""
        stats = self._session.state.device_steps.added_to(self._session.engine.stats())
        return stats | {
            "backend": stats["backend"].decode(),
            "simd_target": stats["simd_target"].decode(),
            "bound": stats["bound"].decode(),
            "last_step_skipped": bool(stats["last_step_skipped"]),
            "grad_norm": None if stats["grad_norm"] < 0 else stats["grad_norm"],
            "step_seconds": self._session.step_seconds,
            "engine_seconds": stats["step_seconds"],
        }

    def close(self) -> None:
        """Frees memory, threads and hooks. A state dict taken earlier stays valid."""
        self._session.close()
        self.state = defaultdict(dict)

    def __del__(self) -> None:
        # A wrapper that subclasses this and forwards attributes, as Lightning's does, owns nothing.
        if self.__dict__.get("_owner") == id(self) and "_session" in self.__dict__:
            self._session.close()

    def __getstate__(self) -> dict[str, Any]:
        if self._session.process_group is not None:
            raise TypeError(
                "offstep: an optimizer with a process_group cannot be copied or pickled"
            )
        self._session.refuse_in_average("copying or pickling the optimizer")
        self._session.access.make_readable()
        history = self._session.gradients.running.saved()
        classes = {"_classes": self._classes} if self._classes else {}
        return {**super().__getstate__(), "_options": self._options, **history, **classes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != running.KEY})
        if not hasattr(self, "_session"):
            self._start(None)
            self._session.gradients.running.go_on_from(state)


set_unscales_in_step(HostOptimizer, True)
