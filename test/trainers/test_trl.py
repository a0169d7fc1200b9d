"""TRL's commands, as docs/recipes.md gives them."""

import pytest

from gpus import needs_gpus
from recipes import (
    DEEP,
    LINES,
    SMALL_GPU_GB,
    TRL,
    assert_matches_its_own_run,
    assert_resumes,
    free_port,
    recipe,
    run,
    set_up,
    try_to_run,
    without_offstep,
)

pytestmark = needs_gpus(2)
PAGED = "offload_gradients, paged"
FP32 = "--dtype float32 --bf16 false"
RESUME = "--resume_from_checkpoint out/checkpoint-3"


@pytest.mark.parametrize("heading", ["A full fine-tune.*?", "LoRA.*?"], ids=["full", "lora"])
def test_sft_on_a_gpu_smaller_than_the_model(heading, tmp_path):
    set_up(tmp_path, layers=DEEP)
    assert (tmp_path / "model/model.safetensors").stat().st_size > 1.3 * SMALL_GPU_GB * 2**30
    command = f"{recipe(heading)} {TRL} --max_length 16"
    command = command.replace("--page", "--page --bucket-bytes=1MB")  # scaled down with the GPU
    alone = try_to_run(tmp_path, without_offstep(command), SIMGPU_MEMORY_GB=SMALL_GPU_GB)
    assert alone.returncode != 0
    losses = assert_matches_its_own_run(tmp_path, command, PAGED, rtol=2e-2, small_gpu=True)
    assert_resumes(tmp_path, f"{command} {RESUME}", losses, SIMGPU_MEMORY_GB=SMALL_GPU_GB)


@pytest.mark.parametrize(
    ("flag", "mode"), [("--shard", "offload_gradients, ZeRO-2"), ("", "default")]
)
def test_sft_on_two_gpus(flag, mode, tmp_path):
    set_up(tmp_path)
    command = f"{recipe('SFT on two GPUs')} {TRL} {FP32} --main_process_port {free_port()}"
    command = command.replace(" --shard", f" {flag}".rstrip())
    losses = assert_matches_its_own_run(tmp_path, command, mode, rtol=1e-4, gpus=2)
    assert_resumes(tmp_path, f"{command} {RESUME}", losses, gpus=2)


def test_sft_in_fp32_is_told_its_own_flag_for_bf16(tmp_path):
    set_up(tmp_path)
    _, said = run(tmp_path, f"{recipe('A full fine-tune.*?')} {TRL} --dtype float32")
    assert sum("advice" in line and "--dtype bfloat16" in line for line in said) == 1


def test_dpo(tmp_path):
    rows = [{"prompt": x[:20], "chosen": x[20:], "rejected": x[20:].upper()} for x in LINES]
    set_up(tmp_path, rows)
    command = f"{recipe('DPO')} {TRL} {FP32} --learning_rate 1e-5"
    assert_matches_its_own_run(tmp_path, command, PAGED, rtol=1e-3)


def test_grpo(tmp_path):
    set_up(tmp_path, [{"prompt": line[:20]} for line in LINES])
    (tmp_path / "rewards.py").write_text(
        "def reward(completions, **_): return [float(sum(map(ord, x)) % 7) for x in completions]"
    )
    sampling = "--num_generations 2 --max_completion_length 8 --beta 0.1"
    command = f"{recipe('GRPO')} {TRL} {FP32} {sampling} --learning_rate 1e-4"
    assert_matches_its_own_run(tmp_path, command, "offload_gradients, overlap_forward", rtol=1e-2)
