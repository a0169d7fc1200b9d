"""Every wait and every hold on a gradient in the Python package, and how to take one out."""

import gc
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import offstep
import test_streams as streams
import test_waits as waits
from gpus import GPU
from support import IN_PLACE

PACKAGE = Path(offstep.__file__).parent


class Mutant(NamedTuple):
    function: str
    old: str  # on one line of that function
    new: str
    test: Callable
    arguments: tuple = ()

    def __str__(self):
        return f"{self.function}: {self.old}"


def read(how, route=GPU):
    return waits.test_a_read_waits_for_an_overlapped_step, (how, route)


EDIT = streams.test_an_edit_counts_whichever_stream_first_used_the_weights
HELD = waits.test_a_gradient_is_held_until_it_has_been_copied
HANDED_OVER = waits.test_a_gradient_is_the_callers_again_once_it_has_been_handed_over
PINNING = waits.test_nothing_is_pinned_while_a_collective_is_in_flight
COLLECTIVES = waits.test_collectives_keep_their_place_among_the_engines_copies
START = waits.test_the_weights_of_rank_0_have_arrived_when_the_optimizer_has_been_made
SIDE_STEP = waits.test_a_step_waits_for_gradients_on_a_side_stream
FSDP_COPY = waits.test_a_gradient_that_fsdp_is_still_copying_to_the_host_is_awaited
SECOND_STEP = waits.test_a_second_overlapped_step_waits_for_the_first_to_see_edits
PACKED = waits.test_packed_weights_are_back_for_every_stream_that_follows_the_step
NO_WAIT = ".is_completed"

# fmt: off
MUTANTS = [Mutant(*row) for row in [
    # New weights
    ("Binding.await_weights", 'self.engine.call("before_use", slot.index)', "pass", *read("module", IN_PLACE)),
    ("Binding.await_weights", 'self.engine.call("before_use", member.index)', "pass", *read("module")),
    ("Binding.settle", 'self.engine.call("wait")', "pass", SECOND_STEP),
    ("Binder.wait", "self.binding.settle()", "pass", *read("wait")),
    ("Binder.close", "self.binding.settle()", "pass", waits.test_closing_completes_an_overlapped_step),
    ("Binder.guard_or_wait", "self.wait()", "pass", waits.test_a_backward_that_steps_waits_at_its_end),
    ("_let_steps_end", 'engine.call("wait")', "pass", *read("exit")),
    ("Overlap._use", "binding.await_weights(slot)", "pass", *read("module")),
    ("Overlap.guard", "binding.await_weights(slot)", "pass", PACKED),
    ("Overlap.guard", "or slot.packed_weights is not None", "", PACKED),
    ("Overlap.guard", "binding.settle()", "pass", waits.test_a_step_waits_once_a_graph_has_captured_the_model),
    ("PendingParameter.__torch_function__", "_await(value)", "pass", *read("parameter")),
    ("_await_each", "_await(param)", "pass", *read("module")),
    ("_await_all", "_await_each(module.parameters())", "pass", waits.test_a_compiled_module_waits_for_all_its_weights),
    ("UnshardGuards._guarded", "self._await_param(member.sharded_param)", "pass", waits.test_fsdp_gathers_shards_only_once_they_are_back),
    # Streams
    ("Binding._arrived", "_cuda.ahead_of_current_stream(stream)", "torch.no_grad()", EDIT, ("reader",)),
    ("ahead_of_current_stream", "torch.cuda.stream(stream)", "torch.no_grad()", EDIT, ("reader",)),
    ("ahead_of_current_stream", "current.wait_stream(stream)", "pass", EDIT, ("step",)),
    ("Binding.announce_streams", "_cuda.current_stream(device)", "None", SIDE_STEP),
    ("Runtime._run", "binding.announce_streams()", "pass", SIDE_STEP),
    ("Runtime.norm", "binding.announce_streams()", "pass", streams.test_the_hosts_norm_waits_for_gradients_on_a_side_stream),
    ("Runtime.follow", "binding.announce_streams()", "pass", waits.test_a_rank_that_has_joined_reads_its_weights_before_they_are_overwritten),
    ("Offloader.send", "_cuda.current_stream(slot.device)", "None", streams.test_training_on_a_slow_side_stream_gives_the_same_bits, ("offload",)),
    ("local_gradient", "_cuda.await_offloaded_gradient(param.device_mesh.device_type, local)", "pass", FSDP_COPY),
    ("await_offloaded_gradient", "torch.cuda.current_stream().synchronize()", "pass", FSDP_COPY),
    # Gradients
    ("GradientTable.__init__", "self._tensors.append(gradient)", "pass", waits.test_gradients_that_had_to_be_laid_out_anew_are_held),
    ("Offloader.send", "self._held.append((slot, gradient))", "pass", HELD, (None,)),
    ("Offloader.send", "self._release(self.most_held_bytes if backward >= 0 else -1)", "pass", HANDED_OVER, ("by hand",)),
    ("Offloader._release", 'self.binding.engine.call("before_gradient_write", self._held[0][0].index)', "pass", HANDED_OVER, ("by backward",)),
    ("Offloader._end_backward", "self._release(-1)", "pass", HANDED_OVER, ("by backward",)),
    ("Offloader.add", "gradient.clone()", "gradient", waits.test_an_addend_is_copied_before_another_branch_overwrites_it),
    ("ReducingOffloader.add", "gradient.clone()", "gradient", waits.test_an_addend_is_copied_before_it_is_reduced),
    ("ReducingOffloader._release", 'self.binding.engine.attempt("before_gradient_write", self._held[0][0].index)', "True", waits.test_a_gradient_is_held_until_it_has_been_reduced),
    ("ReducingOffloader._close_round", "self._release(-1)", "pass", waits.test_a_gradient_given_by_hand_is_let_go_when_it_has_been_reduced),
    # Collectives
    ("Binding.__init__", "self._before_pinning()", "pass", PINNING),
    ("Binding.add", "self._before_pinning()", "pass", PINNING),
    ("Binding._before_pinning", "_cuda.finish_all_work(self.collectives.device)", "pass", PINNING),
    ("finish_all_work", "torch.cuda.synchronize(device)", "pass", PINNING),
    ("Collectives._start", "_cuda.on_stream(asked.stream, self.device)", "torch.no_grad()", COLLECTIVES),
    ("Collectives._start", "self._wait(asked)", "pass", COLLECTIVES),
    ("Collectives._wait", "finish()", "pass", COLLECTIVES),
    ("Collectives.broadcast", ".wait", NO_WAIT, START),
    ("Collectives.all_gather", ".wait", NO_WAIT, COLLECTIVES),
    ("Collectives.reduce_scatter", ".wait", NO_WAIT, COLLECTIVES),
    ("gather_json", "finish()", "pass", START),
    ("start_from_rank_0", "view(-1).view(torch.uint8), 0)()", "view(-1).view(torch.uint8), 0)", START),
    ("start_from_rank_0", "flat.view(torch.uint8), 0)()", "flat.view(torch.uint8), 0)", START),
]]
# fmt: on


def _code_in(code):
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _code_in(constant)


def locate(mutant):
    """Returns the file, the function's code, and the number of the line."""
    found = []
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text()
        if mutant.old not in source:
            continue
        lines = source.splitlines()
        for code in _code_in(compile(source, path, "exec")):
            if code.co_qualname == mutant.function:
                numbers = {n for part in (code, *_code_in(code)) for *_, n in part.co_lines() if n}
                found += [(path, code, n) for n in numbers if mutant.old in lines[n - 1]]
    assert len(found) == 1, f"{mutant} is on {len(found)} lines"
    return found[0]


def apply(mutant):
    """Changes the function in this process, wherever it is referred to from."""
    path, original, number = locate(mutant)
    lines = path.read_text().splitlines()
    lines[number - 1] = lines[number - 1].replace(mutant.old, mutant.new)
    codes = _code_in(compile("\n".join(lines), path, "exec"))
    changed = next(code for code in codes if code.co_qualname == mutant.function)
    gc.unfreeze()
    functions = [
        x
        for x in gc.get_objects()
        if type(x) is types.FunctionType
        and (x.__code__.co_filename, x.__code__.co_qualname) == (str(path), original.co_qualname)
    ]
    assert functions, f"{mutant.function} is not among the functions of {sys.executable}"
    for function in functions:
        function.__code__ = changed
