"""LLaMA-Factory, which has an environment of its own because it pins older libraries."""

import json
import os

import pytest

from commands import ROOT
from gpus import needs_gpus
from recipes import LINES, assert_matches_its_own_run, assert_resumes, recipe, run, set_up

pytestmark = needs_gpus(2)
PATH = f"{ROOT / 'build/llamafactory/bin'}:{os.environ['PATH']}"
CONFIG = {
    "model_name_or_path": "model",
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "full",
    "dataset": "lines",
    "template": "default",
    "output_dir": "out",
    "max_steps": 6,
    "save_steps": 3,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.001,
    "report_to": "none",
}


@pytest.fixture
def folder(tmp_path):
    set_up(tmp_path, [{"instruction": x[:20], "input": "", "output": x[20:]} for x in LINES])
    (tmp_path / "data/dataset_info.json").write_text('{"lines": {"file_name": "train.jsonl"}}')
    (tmp_path / "train.yaml").write_text(json.dumps(CONFIG))
    return tmp_path


@pytest.mark.parametrize(
    ("heading", "gpus", "mode"),
    [
        ("LLaMA-Factory", 1, "offload_gradients, paged"),
        ("LLaMA-Factory on several GPUs", 2, "offload_gradients, ZeRO-2"),
    ],
)
@pytest.mark.parametrize(("more", "rtol"), [("", 2e-2), (" pure_bf16=false", 1e-3)])
def test_it_gives_its_own_losses_and_resumes(heading, gpus, mode, more, rtol, folder):
    command, options = recipe(heading) + more, {"gpus": gpus, "PATH": PATH}
    losses = assert_matches_its_own_run(folder, command, mode, rtol, **options)
    assert_resumes(folder, f"{command} resume_from_checkpoint=out/checkpoint-3", losses, **options)


def test_its_conversion_to_fp32_is_noticed(folder):
    _, said = run(folder, f"{recipe('LLaMA-Factory')} pure_bf16=false bf16=true", PATH=PATH)
    assert any("parameters in fp32" in line for line in said)
    assert sum("advice" in line and "pure_bf16: true" in line for line in said) == 1
