"""The launcher leaves a run of the real DeepSpeed as it was."""

import json

import pytest

from commands import ROOT
from recipes import free_port, try_to_run

SCRIPT = """
import sys, torch, deepspeed
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
if sys.argv[1] == "accelerate":
    import accelerate
    plugin = accelerate.DeepSpeedPlugin("config.json")
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    engine, _ = accelerator.prepare(model, optimizer)
else:
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config="config.json")
for _ in range(3):
    loss = engine(torch.ones(1, 8, device=engine.device)).square().sum()
    engine.backward(loss)
    engine.step()
    print("result", loss.item(), type(optimizer).__module__)
"""


@pytest.mark.parametrize("through", ["initialize", "accelerate"])
def test_deepspeed_is_left_alone_with_the_reason(through, tmp_path):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"gradient_accumulation_steps": 1}))
    (tmp_path / "train.py").write_text(SCRIPT)
    start = f"torchrun --master-port {free_port()} train.py {through}"
    environment = {"PYTHONPATH": ROOT / "build/peers", "ACCELERATE_USE_DEEPSPEED": "true"}
    runs = [
        try_to_run(tmp_path, f"{launcher} {start}", **environment)
        for launcher in ("", "python -m offstep --offload-gradients")
    ]
    own, ours = ([x for x in run.stdout.splitlines() if x.startswith("result")] for run in runs)
    assert len(own) == 3 and ours == own, runs[1].stderr
    (said,) = (line for line in runs[1].stderr.splitlines() if line.startswith("offstep:"))
    assert said.startswith("offstep: left the trainer alone, because DeepSpeed has an optimizer")
