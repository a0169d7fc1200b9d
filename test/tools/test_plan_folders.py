"""What offload-bench plan counts in folders that are laid out as real models' are."""

import json
import shutil
import struct
from pathlib import Path

import pytest

from commands import attempt, bench_json, output_of


def layers(prefix, numbers=range(4), dtype="BF16"):
    return {f"{prefix}.{i}.weight": (dtype, [10, 10]) for i in numbers}


def index_of(files):
    return {"weight_map": {name: file for file, tensors in files.items() for name in tensors}}


def shards(pattern, first=1):
    halves = [layers("model.layers", [0, 1]), layers("model.layers", [2, 3])]
    return {pattern.format(first + k) + ".safetensors": half for k, half in enumerate(halves)}


def inside(folder, files):
    return {f"{folder}/{name}": contents for name, contents in files.items()}


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            header = {key: {"dtype": t, "shape": shape} for key, (t, shape) in contents.items()}
            text = json.dumps(header).encode()
            (folder / name).write_bytes(struct.pack("<Q", len(text)) + text)
        else:
            (folder / name).write_text(json.dumps(contents))


WHOLE = layers("model.layers")
MODEL = {"model.safetensors": WHOLE}
SHARDS = shards("model-0000{}-of-00002")
FIRST_SHARD = dict([next(iter(SHARDS.items()))])
INDEX = {"model.safetensors.index.json": index_of(SHARDS)}
CONSOLIDATED = {"consolidated.safetensors": layers("layers")}
LORA = {"down.0.lora_A.weight": ("F32", [2, 10])}
UNET = "diffusion_pytorch_model"
STATE = {"offstep-ab-0.safetensors": {"0.exp_avg": ("F32", [9]), "0.exp_avg_sq": ("F32", [9])}}
BUFFERS = {
    "relative_position_index": ("I64", [900]),
    "position_ids": ("I32", [1, 900]),
    "h.0.attn.bias": ("U8", [1, 1, 30, 30]),
    "padding": ("BOOL", [900]),
}
TIED = ["shared", "encoder.embed_tokens", "decoder.embed_tokens"]

# Each of these holds a model of 400 parameters.
CLEAR = {
    "consolidated and shards": CONSOLIDATED | SHARDS,
    "consolidated and indexed shards": CONSOLIDATED | SHARDS | INDEX,
    "consolidated and only the index": CONSOLIDATED | INDEX,
    "consolidated and other shards": CONSOLIDATED | shards("llama-{}-of-2"),
    "shards from zero": shards("model-0000{}-of-00001", first=0),
    "shards named after the file": shards("model.safetensors-0000{}-of-00002"),
    "shards and a stale one": SHARDS | INDEX | {"model-00003-of-00003.safetensors": WHOLE},
    "shards and their variant": SHARDS | shards("model.fp16-0000{}-of-00002"),
    "only the variant's shards": INDEX | shards("model-0000{}-of-00002.fp16"),
    "only variants": {f"{UNET}.{kind}.safetensors": WHOLE for kind in ("fp16", "fp32", "non_ema")},
    "equal parts": shards("part{}"),
    "a name like a shard's": {"best-of-5.safetensors": WHOLE},
    "an epoch": {"model-epoch-03-of-10.safetensors": WHOLE},
    "an adapter beside shards": SHARDS | {"adapter_model.safetensors": LORA},
    "an adapter beside any name": {"sd.safetensors": WHOLE, "style.safetensors": LORA},
    "an optimizer's state beside": {"weights.safetensors": WHOLE} | STATE,
    "a moving average": {"sd.safetensors": WHOLE | layers("model_ema.layers")},
    "a pipeline": {"model_index.json": {}, "x.safetensors": LORA} | inside("unet", MODEL),
    "original": SHARDS | inside("original", CONSOLIDATED),
    "a run that has ended": MODEL | inside("checkpoint-5", MODEL),
    "a run in progress": inside("checkpoint-5", MODEL) | inside("checkpoint-10", FIRST_SHARD),
    "a cache with no refs": inside("snapshots/abc", SHARDS),
    "integer buffers": {"model.safetensors": WHOLE | BUFFERS},
    "dequantized": MODEL | {"config.json": {"quantization_config": {"bits": 4}}},
    "a shared embedding": {"model.safetensors": {f"{x}.weight": ("F32", [400]) for x in TIED}},
    "modules": {
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}],
        "model.safetensors": layers("layer", range(3)),
        "2_Dense/model.safetensors": layers("layer", [0]),
    },
}

# With the words that the refusal must have.
UNCLEAR = {
    "a pipeline": (
        {"model_index.json": {}, f"vae/{UNET}.bin": ""} | inside("unet", MODEL),
        "/unet or /vae",
    ),
    "two models": (
        {"ae.safetensors": layers("up", [0]), "flux.safetensors": WHOLE},
        "/ae.safetensors or /flux.safetensors",
    ),
    "two of one size": (
        {"a.safetensors": layers("encoder"), "b.safetensors": layers("decoder")},
        "/a.safetensors or /b.safetensors",
    ),
    "two of Accelerate's": (MODEL | {"model_1.safetensors": WHOLE}, "or /model_1.safetensors"),
    "slices": ({f"consolidated.0{k}.safetensors": WHOLE for k in (0, 1)}, "slices"),
    "a missing shard": (FIRST_SHARD | CONSOLIDATED, "or pass /consolidated.safetensors"),
    "a missing indexed shard": (FIRST_SHARD | INDEX, "model-00002-of-00002"),
    "an index and an extra": (INDEX | {"head.safetensors": layers("head", [0])}, "missing"),
    "pickles and an extra": ({"pytorch_model.bin": "", "head.safetensors": WHOLE}, ".bin files"),
    "pickles and a module": ({"pytorch_model.bin": ""} | inside("2_Dense", MODEL), "count"),
    "an adapter on top": ({"x.safetensors": LORA} | inside("unet", MODEL), "or /unet"),
}

QUANTIZED = {
    "AWQ and GPTQ": {"q.qweight": ("I32", [10, 1])},
    "bitsandbytes": {"q.weight": ("U8", [10, 1])},
    "bitsandbytes in bf16": {"q.weight": ("BF16", [5, 1]), "q.weight.absmax": ("U8", [1])},
    "compressed-tensors": {"q.weight_packed": ("I32", [10, 1]), "q.weight_shape": ("I64", [2])},
    "MLX": {"q.weight": ("U32", [10, 1]), "q.scales": ("F16", [10, 1])},
    "MXFP4": {"experts.down_proj_blocks": ("U8", [10]), "experts.down_proj_scales": ("U8", [1])},
    "fp8": {"experts.down_proj": ("F8_E4M3", [10]), "experts.down_proj_scale": ("F32", [1])},
}


def refusal_of(path):
    done = attempt("offload-bench", "plan", path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    return done.stderr.replace(str(path), "")


@pytest.mark.parametrize("layout", CLEAR)
def test_one_model_is_counted_once(tmp_path, layout):
    write(tmp_path, CLEAR[layout])
    assert bench_json("plan", tmp_path)["params"] == 400


@pytest.mark.parametrize("layout", UNCLEAR)
def test_an_unclear_folder_is_refused_with_what_to_pass(tmp_path, layout):
    files, advice = UNCLEAR[layout]
    write(tmp_path, files)
    assert advice in refusal_of(tmp_path)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_model_is_refused_however_large_its_embedding(tmp_path, kind):
    write(tmp_path, {"model.safetensors": {"embedding": ("F16", [9000])} | QUANTIZED[kind]})
    assert "quantized" in refusal_of(tmp_path)


def test_offsteps_own_checkpoint_is_not_taken_for_a_model(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "python/checkpoint-v1", tmp_path / "saved")
    assert "optimizer's state" in refusal_of(tmp_path / "saved")


def test_a_shard_or_an_index_stands_for_all_the_shards_and_an_adapter_for_itself(tmp_path):
    write(tmp_path, SHARDS | INDEX | {"lora/adapter_model.safetensors": LORA})
    for name in [*SHARDS, *INDEX]:
        assert bench_json("plan", tmp_path / name)["params"] == 400
    assert bench_json("plan", tmp_path / "lora")["params"] == 20
    assert output_of("offload-bench", "plan", tmp_path).startswith(f"Counted {tmp_path}/model.")


def test_a_snapshot_of_links_is_read_by_the_links_names(tmp_path):
    write(tmp_path / "blobs", {f"{k}.safetensors": x for k, x in enumerate(SHARDS.values())})
    (tmp_path / "snapshot").mkdir()
    for k, name in enumerate(SHARDS):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{k}.safetensors")
    assert bench_json("plan", tmp_path / "snapshot")["params"] == 400
    (tmp_path / "blobs/1.safetensors").unlink()
    assert "model-00002-of-00002" in refusal_of(tmp_path / "snapshot")
