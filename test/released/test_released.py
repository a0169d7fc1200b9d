"""Programs and files that were made for a release keep working."""

from pathlib import Path

import pytest
import torch

import pickles
from support import python, snapshot
from surface import surface

HERE = Path(__file__).parent


def test_every_released_name_argument_flag_field_and_c_declaration_is_still_there():
    released = set((HERE / "surface.txt").read_text().splitlines())
    assert not released.difference(surface(HERE.parents[1]))


@pytest.mark.parametrize("name", [name for name in pickles.MAKERS if name != "installed"])
def test_a_pickled_model_and_optimizer_train_on(name):
    loaded = torch.load(HERE / "pickles-2ffa2b0.pt", weights_only=False)[name]
    fresh = pickles.trained(name)
    assert type(loaded[1]) is type(fresh[1])
    for model, optimizer in (loaded, fresh):
        pickles.step(model, optimizer)
        model(torch.ones(3))  # which runs any hooks that were saved with it
    torch.testing.assert_close(snapshot(loaded[1]), snapshot(fresh[1]))


def test_a_pickle_is_what_first_imports_offstep():
    script = f"""
        import torch
        _, optimizer = torch.load("{HERE}/pickles-2ffa2b0.pt", weights_only=False)["installed"]
        optimizer.param_groups[0]["params"][0].sum().backward()
        optimizer.step()
        print(int(optimizer.state_dict()["state"][0]["step"]))
    """
    assert python(script) == "2\n"
