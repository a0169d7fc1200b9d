"""Models from their real libraries, paged, against the same models on the device."""

import copy
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

import offstep
from paged import (
    assert_same_backward,
    assert_same_weights,
    gradients_of,
    on_cpu,
    on_each_device,
    pair,
    poisoned,
)
from support import assert_same_bits, noise, snapshot
from tiny import llama

SMALL = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDE = SMALL | {"intermediate_size": 256}
DECODER = WIDE | {"num_key_value_heads": 2, "use_cache": False}
TOKENS = torch.randint(3, 256, (2, 64), generator=torch.Generator().manual_seed(0))


def made(name, config, **options):
    return lambda: getattr(transformers, name)(getattr(transformers, config)(**options))


def on_tokens(model):
    tokens = TOKENS.to(model.device)
    return model(input_ids=tokens, labels=tokens).loss


def on_images(model):
    images = noise((2, 3, 32, 32), 0).to(model.device, model.dtype)
    return model(images).logits.float().square().mean()


def on_speech(model):
    speech = noise((2, 8, 32), 0).to(model.device, model.dtype)
    return model(input_features=speech, labels=TOKENS[:, :8].to(model.device)).loss


def unet():
    import diffusers

    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DModel(8, block_out_channels=(64, 128), layers_per_block=1, **blocks)


def denoising(model):
    return model(noise((1, 3, 8, 8), 0).to(model.device, model.dtype), 7).sample.square().mean()


def torchs_encoder():
    layer = torch.nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2)


def encoding(model):
    first = next(model.parameters())
    return model(noise((2, 64, 128), 0).to(first.device, first.dtype))[..., 0].float().mean()


T5 = {"d_model": 128, "d_ff": 256, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
WHISPER = {
    **{
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    },
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    **{"d_model": 128, "num_mel_bins": 8, "max_source_positions": 16, "vocab_size": 256},
}
MODELS = {
    "llama": (lambda: llama(128, 256), on_tokens),
    "gpt2": (made("GPT2LMHeadModel", "GPT2Config", **SMALL), on_tokens),
    "bert": (made("BertForMaskedLM", "BertConfig", **WIDE), on_tokens),
    "t5": (made("T5ForConditionalGeneration", "T5Config", vocab_size=256, **T5), on_tokens),
    "whisper": (made("WhisperForConditionalGeneration", "WhisperConfig", **WHISPER), on_speech),
    "mixtral": (made("MixtralForCausalLM", "MixtralConfig", **DECODER), on_tokens),
    "resnet": (
        made("ResNetForImageClassification", "ResNetConfig", hidden_sizes=[64, 256], depths=[2, 2]),
        on_images,
    ),
    "unet": (unet, denoising),
    "encoder": (torchs_encoder, encoding),
}


@on_each_device
@pytest.mark.parametrize("name", MODELS)
def test_gradients_moments_and_weights_have_a_resident_models_bits(device, name):
    make, loss_of = MODELS[name]
    torch.manual_seed(0)
    model, resident, pager = pair(make().bfloat16(), device, activations=True)
    assert pager.stats()["host_bytes"] > pager.stats()["device_bytes"]
    with poisoned():
        assert_same_backward(model, resident, loss_of)
    results = []
    for one in (model, resident):
        one.zero_grad()
        if getattr(one, "supports_gradient_checkpointing", False):
            one.gradient_checkpointing_enable()
        if hasattr(one, "enable_gradient_checkpointing"):
            one.enable_gradient_checkpointing()
        optimizer = offstep.AdamW(one.parameters(), offload_gradients=True, max_grad_norm=0.1)
        torch.manual_seed(0)
        for _ in range(2):
            loss_of(one).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.inference_mode():
            results.append((snapshot(optimizer), loss_of(one.eval())))
    assert_same_bits(*results)


@on_each_device
@pytest.mark.parametrize("pages_first", [False, True])
@pytest.mark.parametrize("dora", [False, True])
def test_lora_trains_merges_saves_and_generates(device, pages_first, dora, tmp_path):
    results = []
    for pages in (True, False):
        model = llama(128, 256).bfloat16()
        move = (lambda x: offstep.page(x, device)) if pages else (lambda x: x.to(device))
        if pages_first:
            move(model)
        torch.manual_seed(0)
        config = peft.LoraConfig(r=64, target_modules="all-linear", use_dora=dora)
        model = peft.get_peft_model(model, config)
        if not pages_first:
            move(model)
        optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.01)
        for _ in range(2):
            on_tokens(model).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(tmp_path / "adapter")
        adapter = peft.utils.load_peft_weights(str(tmp_path / "adapter"), "cpu")
        merged = model.merge_and_unload()
        text = merged.generate(TOKENS[:1, :4].to(device), max_new_tokens=4, use_cache=True)
        merged.save_pretrained(tmp_path / str(pages))
        saved = (tmp_path / str(pages) / "model.safetensors").read_bytes()
        results.append(((copy.deepcopy(adapter), text), saved))
    assert_same_bits(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


@on_each_device
def test_a_model_from_mapped_files_lets_go_of_them_and_can_be_resized(device, tmp_path):
    llama(128, 256).bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)
    model, resident, _ = pair(model, device)
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()
    for one in (model, resident):
        torch.manual_seed(0)
        one.resize_token_embeddings(300, mean_resizing=False)
    assert_same_backward(model, resident, on_tokens)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "paged" in repr(model.lm_head.weight)
    assert_same_weights(model, resident)
    assert on_cpu([model.lm_head.weight])[0].shape == (300, 128)


@on_each_device
def test_the_manuals_chunked_loss_works_with_a_paged_output_layer(device):
    manual, names = (Path(__file__).parents[2] / "docs/paging.md").read_text(), {"torch": torch}
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1], names)
    model = llama(128, 4096)
    model.gradient_checkpointing_enable()
    model, resident, pager = pair(model, device, activations=True)

    def chunked(one):
        return names["chunked_loss"](one, TOKENS.to(device), 16)

    for _ in range(2):
        before = pager.stats()
        assert_same_backward(model, resident, chunked)
    assert pager.stats()["misses"] == before["misses"]
    assert pager.stats()["bytes_to_device"] - before["bytes_to_device"] < 3 * before["host_bytes"]
    resident.zero_grad()
    on_tokens(resident).backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(resident))
