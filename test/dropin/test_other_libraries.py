"""Optimizer classes of other libraries give their own result, or are refused by name."""

import copy
import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

import offstep
from classes import assert_same_result, copies_of, params_on
from paged import on_each_device
from support import run

LIBRARIES = Path(__file__).parents[2] / "build/optimizers"


def class_named(name):
    """timm's optimizers need none of the rest of it, which would import torchvision."""
    sys.modules.setdefault("timm_optim", types.ModuleType("timm_optim")).__path__ = [
        str(LIBRARIES / "timm/optim")
    ]
    module, _, attribute = name.rpartition(".")
    with mock.patch.object(sys, "path", [*sys.path, str(LIBRARIES)]):
        return getattr(importlib.import_module(module), attribute)


@on_each_device
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("transformers.optimization.Adafactor", {"relative_step": False, "beta1": 0.9}),
        ("lion_pytorch.Lion", {"weight_decay": 0.1}),
        ("madgrad.MADGRAD", {}),
        ("timm_optim.lamb.Lamb", {"max_grad_norm": None}),
        ("timm_optim.adan.Adan", {}),
        ("timm_optim.adafactor_bv.AdafactorBigVision", {"momentum": None}),
    ],
)
def test_fifty_steps_with_a_scheduler_and_resumes(name, options, device, tmp_path):
    kind, options = class_named(name), {"lr": 0.01, **options}
    params = params_on(device, shapes=[(7,), (24, 40), (3, 5)])
    own = kind(copies := copies_of(params), **options)

    def make():
        return offstep.Offloaded(params, kind, optimizer_kwargs=options, bucket_bytes=500)

    optimizer = make()
    for step in range(50 if device == "cpu" else 12):
        if step == 4:
            optimizer.save(tmp_path)
            (optimizer := make()).load(tmp_path)
        elif step == 8:
            (optimizer := make()).load_state_dict(copy.deepcopy(own.state_dict()))
        for one, some in ((optimizer, params), (own, copies)):
            run(one, some, [step])
            one.param_groups[0]["lr"] *= 0.97
    assert_same_result(optimizer, own)


@on_each_device
@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("prodigyopt.Prodigy", {}, "Prodigy needs all its tensors at once"),
        ("timm_optim.lamb.Lamb", {}, "Lamb needs all its tensors at once.*max_grad_norm"),
        ("timm_optim.lamb.Lamb", {"max_grad_norm": 1.0}, "optimizer_kwargs"),
        ("schedulefree.AdamWScheduleFree", {}, "AdamWScheduleFree swaps the weights"),
    ],
)
def test_a_class_that_cannot_be_stepped_in_pieces_is_refused(name, options, cause, device):
    with pytest.raises(ValueError, match=cause):
        offstep.Offloaded(params_on(device), class_named(name), **options)
