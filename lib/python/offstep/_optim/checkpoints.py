"""Saving and loading, which bring the session up to date. The engine reads and writes the files."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from offstep._gradients import running
from offstep._native import abi
from offstep._native.interrupts import uninterrupted
from offstep._optim.session import Session
from offstep._params.index import CLASS
from offstep._state.notes import SavedNotes, notes_on
from offstep._state.state_dict import entries_from, groups_from
from offstep._torch.autograd import outside_autograd
from offstep._torch.optim import load_hooks


def _folder(path: Any) -> bytes:
    try:
        folder = os.fsencode(path)
    except TypeError:
        raise TypeError(
            f"offstep: path must name a folder, not be a {type(path).__name__}"
        ) from None
    if not folder or b"\0" in folder:
        raise ValueError(f"offstep: {path!r} is not a path")
    return folder


def save(session: Session, path: Any, allows_pending_sums: bool = False) -> None:
    session.refuse_in_join("save")
    session.refuse_in_average("save()")
    folder, notes = _folder(path), notes_on(session.optimizer.param_groups)
    try:
        session.wait()  # the state must be that of a whole step
    except RuntimeError:
        pass  # After a device error the engine takes no changes, but its state may still be whole.
    else:
        session.bind_shared(only_reads=True)
    session.gradients.notice_dropped()
    if not allows_pending_sums:  # the engine refuses only for those that it knows of
        session.gradients.bring_all_to_host()
    notes["bound"] = [bound.index for bound in session.bound.values()]
    if clipping := session.gradients.running.saved().get(running.KEY):
        notes[running.KEY] = {"limit": clipping["limit"]}  # the engine saves the history
    with outside_autograd():
        arrays = session.state.arrays_to_save(notes)
    text = json.dumps({"torch": notes}).encode()
    session.engine.save(folder, text, allows_pending_sums, arrays)


def _settings_of(group: abi.Group) -> dict[str, Any]:
    settings = {key: getattr(group, key) for key in ("lr", "eps", "weight_decay")}
    if group.seed:
        settings["seed"] = group.seed
    if group.l2_decay:
        settings["decoupled_weight_decay"] = False
    return {**settings, "betas": (group.beta1, group.beta2), "maximize": bool(group.maximize)}


def load(session: Session, path: Any) -> None:
    session.before_load()
    folder, groups, engine = _folder(path), session.optimizer.param_groups, session.engine
    session.bind_shared()
    try:
        notes = SavedNotes(folder)
    except (OSError, ValueError):
        if session.collectives:  # the other ranks wait in this call, and must fail too
            engine.load(folder)
        raise
    notes.require_fit(groups)
    clipping = running.checked(notes.all.get(running.KEY))
    session.bind(notes.wants)
    try:
        with outside_autograd():
            arrays, take_arrays = session.state.arrays_to_load(notes)
    except MemoryError as error:
        if session.collectives:  # as above
            with contextlib.suppress(ValueError):
                engine.call("agree", str(error).encode())
        raise

    def after_load() -> None:
        take_arrays()
        session.state.show_loaded()
        session.gradients.running.load(clipping, is_in_engine=True)
        for index, group in enumerate(groups):
            group.pop("seed", None)
            if notes.settings:
                group.update({k: v for k, v in notes.settings[index].items() if k != CLASS})
            else:
                group.update(_settings_of(engine.ask(abi.Group, "get_group", index)))

    session.replicas.doubt_weights()
    engine.load(folder, after_load, arrays)
    engine.pass_on_warnings()


def load_state_dict(session: Session, optimizer: Any, loaded: Any) -> None:
    """torch's own would cast the state to the parameters' type, and move it to their device."""
    if not isinstance(loaded, Mapping):
        raise TypeError(f"offstep: a state dict must be a dict, not a {type(loaded).__name__}")
    before, after = load_hooks(optimizer)
    loaded = dict(loaded)
    for hook in before:
        loaded = result if (result := hook(optimizer, loaded)) is not None else loaded
    groups = groups_from(loaded, optimizer)
    entries = defaultdict(dict, entries_from(loaded, groups))
    clipping = running.checked(loaded.get(running.KEY))
    session.before_load()
    session.bind(loaded=(groups, entries))
    with outside_autograd():
        take_the_rest = session.state.prepare_to_take_over(entries, loaded)

    def replace_all() -> None:
        take_the_rest()
        if entries:
            session.replicas.doubt_weights()
        with outside_autograd():
            session.state.take_over(entries)
        session.gradients.running.load(clipping)
        session.optimizer.__setstate__({"state": entries, "param_groups": groups})

    uninterrupted(replace_all)
    for hook in after:
        hook(optimizer)
