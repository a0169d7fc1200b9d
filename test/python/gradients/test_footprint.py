"""Warnings about gradients that take more of the GPU than a user would think."""

import pytest
import torch
from torch import nn

import offstep
from offstep._torch import cuda
from support import noise


def embedding_and_head(tied):
    """Each of the two weights takes 4000 bytes."""
    model = nn.Sequential(nn.Embedding(100, 10), nn.Linear(10, 100, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("tied", "offloads", "room", "message"),
    [
        (False, False, 16_000, None),
        (False, False, 15_999, "of gradients. Pass offload_gradients=True"),
        (False, True, 12_000, None),
        (False, True, 11_999, "of gradients. Even with offload_gradients=True"),
        (True, False, 16_000, None),
        (True, False, 15_999, "tied weight's counts three times. Even with"),
        (True, True, 16_000, None),
        (True, True, 15_999, "tied weight's counts three times. Even with"),
    ],
)
def test_gradients_that_cannot_fit_get_one_warning(
    tied, offloads, room, message, monkeypatch, recwarn
):
    monkeypatch.setattr(cuda, "memory_bytes", lambda device: room)
    model = embedding_and_head(tied)
    offstep.AdamW(model.parameters(), offload_gradients=offloads).zero_grad()
    assert [message in str(warning.message) for warning in recwarn] == [True] * bool(message)


def test_frozen_weights_count_for_no_gradient_until_they_are_unfrozen(monkeypatch, recwarn):
    monkeypatch.setattr(cuda, "memory_bytes", lambda device: 13_000)
    model = embedding_and_head(tied=False)
    model[1].requires_grad_(False)
    optimizer = offstep.AdamW(model.parameters())
    assert not recwarn
    model[1].requires_grad_(True)
    with pytest.warns(RuntimeWarning, match="offload_gradients=True"):
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("compiled", "mode", "warns"),
    [
        ("whole", "offload_gradients", True),
        ("whole, after a warm-up", "step_in_backward", True),
        ("whole", None, False),
        ("blocks", "offload_gradients", False),
    ],
)
def test_compiling_the_whole_model_gets_one_warning(streamed, compiled, mode, warns, recwarn):
    torch.compiler.reset()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(3)))
    model.to(streamed.device)
    optimizer = streamed.adamw(model.parameters(), **({mode: True} if mode else {}))
    run = model if compiled == "blocks" else torch.compile(lambda x: model(x), backend="aot_eager")
    if compiled == "blocks":
        model = run = nn.Sequential(*(torch.compile(x, backend="aot_eager") for x in model))
    for step in range(5):
        call = model if "warm-up" in compiled and step < 3 else run
        call(noise((2, 8), step).to(streamed.device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    messages = [str(warning.message) for warning in recwarn if "offstep" in str(warning.message)]
    assert len(messages) == warns
    assert all(f"{mode}=True" in text and "Compile each block" in text for text in messages)
