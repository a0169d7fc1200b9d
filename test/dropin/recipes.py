"""Runs the blocks of docs/recipes.md, with offstep and without, on small models and data."""

import json
import re
import shutil
import socket

import tokenizers
import torch
import transformers

from commands import ROOT, attempt

TEXT = (ROOT / "LICENSE").read_text()
LINES = [line.strip() for line in TEXT.splitlines() if len(line) > 60]
STEPS = "--max_steps 6 --save_steps 3 --logging_steps 1 --per_device_train_batch_size 2"
TRL = f"{STEPS} --learning_rate 1e-3 --report_to none"
SMALL_GPU_GB = 0.07  # write_llama(layers=DEEP) takes 0.1 in bf16
DEEP = 64


def recipe(heading):
    page = (ROOT / "docs/recipes.md").read_text()
    return re.search(rf"# {heading}\n.*?```sh\n(.*?)\n```", page, re.DOTALL)[1]


def without_offstep(command):
    plain = re.sub(r"python -m offstep( --\S+)* ", "", command)
    return f"python {plain}" if plain.split()[0].endswith(".py") else plain


def write_llama(folder, layers=2):
    """The tokenizer has a token for each byte."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {x: i for i, x in enumerate(["<end>", *letters])}
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    ends = {"eos_token": "<end>", "pad_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **ends).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=layers,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=0,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def set_up(folder, rows=None, layers=2):
    write_llama(folder / "model", layers)
    (folder / "data").mkdir()
    rows = rows or [{"text": line} for line in LINES]
    (folder / "data/train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "text.txt").write_text(TEXT)
    for name in ("train_loop.py", "train_diffusion.py"):
        shutil.copy(ROOT / "docs/examples" / name, folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def try_to_run(folder, command, gpus=1, **environment):
    own = {"MODEL": "model", "DATA": "data", "HF_HOME": folder / "cache", "HF_HUB_OFFLINE": 1}
    own["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    return attempt("bash", "-c", command, cwd=folder, **own | environment)


def run(folder, command, **options):
    """Returns the losses, and offstep's lines."""
    done = try_to_run(folder, command, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    losses = list(map(float, re.findall(r"^loss (\S+)$", done.stdout, re.MULTILINE)))
    return losses or [row["loss"] for row in log_in(folder)], re.findall("offstep: .*", done.stderr)


def log_in(folder):
    state = json.loads((folder / "out/checkpoint-6/trainer_state.json").read_text())
    return [row for row in state["log_history"] if "loss" in row]


def assert_took_over(said, mode):
    (line,) = (x for x in said if "took over" in x)
    assert f"Mode: {mode}." in line
    assert sum("verdict" in x for x in said) == 1
    assert not any("warning" in x for x in said), said


def assert_matches_its_own_run(folder, command, mode, rtol, small_gpu=False, **options):
    expected, _ = run(folder, without_offstep(command), **options)
    shutil.rmtree(folder / "out", ignore_errors=True)
    options |= {"SIMGPU_MEMORY_GB": SMALL_GPU_GB} if small_gpu else {}
    found, said = run(folder, command, **options)
    assert_took_over(said, mode)
    assert len(set(expected)) > 3 < len(found) == 6
    torch.testing.assert_close(found, expected, rtol=rtol, atol=rtol / 100)
    return found


def assert_resumes(folder, command, losses, **options):
    assert list(folder.glob("out/checkpoint-3/optimizer-offstep/*.safetensors"))
    shutil.rmtree(folder / "out/checkpoint-6")
    assert run(folder, command, **options)[0] == losses
