"""The recipes that are light enough for every run. test/trainers has the rest."""

import diffusers

from gpus import needs_gpus
from recipes import TRL, assert_matches_its_own_run, log_in, recipe, set_up, try_to_run

pytestmark = needs_gpus()


def test_a_plain_loop(tmp_path):
    set_up(tmp_path)
    command = f"{recipe('A plain loop')} --max_steps 6 --tokens 32"
    assert_matches_its_own_run(tmp_path, command, "offload_gradients, paged", rtol=2e-2)  # bf16


def test_a_diffusers_script(tmp_path):
    set_up(tmp_path)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(8, layers_per_block=1, block_out_channels=(32, 32), **blocks)
    unet.save_pretrained(tmp_path / "unet")
    command, mode = f"{recipe('Diffusers')} --max_steps 6", "offload_gradients, overlap_forward"
    assert_matches_its_own_run(tmp_path, command, mode, rtol=1e-3, MODEL="unet")


def test_trl_sft_pages_the_model_that_it_loads_onto_the_gpu(tmp_path):
    set_up(tmp_path)
    command = f"{recipe('A full fine-tune.*?')} {TRL} --dtype float32 --bf16 false"
    assert_matches_its_own_run(tmp_path, command, "offload_gradients, paged", rtol=1e-3)
    assert all(0 <= row["offstep/waited_share"] <= 1 for row in log_in(tmp_path)[1:])


def test_a_run_that_fills_the_gpu_is_told_of_paging(tmp_path):
    (tmp_path / "big.py").write_text(
        "import torch; o = torch.optim.AdamW([torch.ones(1)]); torch.empty(2**40, device='cuda')"
    )
    said = try_to_run(tmp_path, "python -m offstep big.py").stderr.splitlines()[-1]
    assert "ran out of memory" in said and "--page before the command" in said
