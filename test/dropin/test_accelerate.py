import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin

import offstep
from tiny import assert_same_run, every_way, examples, has_gpus, llama, on_one, on_two, on_two_gpus


def run(options, folder, resumes=False, fsdp=False, by_tokens=False, limit=0.3):
    sharding = {
        "fsdp_version": 2,
        "auto_wrap_policy": "transformer_based_wrap",
        "state_dict_type": "SHARDED_STATE_DICT",
    }
    accelerator = Accelerator(
        cpu=not has_gpus(),
        gradient_accumulation_steps=2,
        fsdp_plugin=FullyShardedDataParallelPlugin(**sharding) if fsdp else None,
    )
    if options is not None:
        offstep.attach(accelerator, **options)
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-6)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)
    loader = torch.utils.data.DataLoader(examples(), batch_size=2)
    model, wrapped, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resumes:
        accelerator.load_state(folder)

    log = []
    for batch in list(loader)[6 * resumes : 12]:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                for param in model.parameters() if by_tokens else ():
                    param.grad *= 30 / (batch["labels"] >= 0).sum()
                log.append(
                    [loss.item(), accelerator.clip_grad_norm_(model.parameters(), limit).item()]
                )
            wrapped.step()
            scheduler.step()
            wrapped.zero_grad()
        if len(log) == 3 and accelerator.sync_gradients and not resumes:
            accelerator.save_state(folder)
    assert isinstance(optimizer, offstep.AdamW) == (options is not None)
    accelerator.wait_for_everyone()
    return log


def matches_torch_across_a_resume(options, folder, **way):
    expected = run(None, folder / "torch", **way)
    found = run(options, folder / "offstep", **way)
    assert_same_run(found, expected)
    assert (folder / "offstep/optimizer-offstep/manifest.json").exists()
    for source in ("offstep", "torch"):
        assert_same_run(found[:3] + run(options, folder / source, resumes=True, **way), expected)


@every_way
@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_a_loop_matches_torch_across_a_resume(world, options, tmp_path):
    matches_torch_across_a_resume({"transfer": world.transfer, **options}, tmp_path)


@on_two_gpus
def test_a_loop_under_fsdp2_does_too(world, tmp_path):
    options = {"offload_gradients": True, "overlap_forward": True}
    matches_torch_across_a_resume(options, tmp_path, fsdp=True)


@on_one
def test_a_loop_that_scales_by_the_token_count_does_too(world, tmp_path):
    matches_torch_across_a_resume({"offload_gradients": True}, tmp_path, by_tokens=True)


@on_one
def test_an_optimizer_that_gets_new_options_still_overlaps(world):
    model = torch.nn.Linear(200, 200)
    optimizer = offstep.AdamW(model.parameters())
    optimizer.overlap_forward(model)
    accelerator = offstep.attach(Accelerator(cpu=True), offload_gradients=True)
    prepared, optimizer = accelerator.prepare(model, optimizer)
    accelerator.backward(prepared(torch.ones(200)).sum())
    optimizer.step()
    assert type(model.weight) is not torch.nn.Parameter


@on_two
def test_no_other_optimizer_may_step_gradients_that_nothing_averages(world):
    accelerator = offstep.attach(Accelerator(cpu=True), shard=True)
    torch.manual_seed(world.rank)
    model = accelerator.prepare(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
    first, second = accelerator.gather(model[0].weight[None])
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match=r"nothing averages the gradient of 0\.weight"):
        torch.optim.SGD(model.parameters()).step()
    optimizer = accelerator.prepare(torch.optim.AdamW(model[0].parameters()))
    with pytest.raises(RuntimeError, match=r"gradient of 1\.weight\. Freeze it"):
        optimizer.step()
    with pytest.raises(ValueError, match=r"before accelerator\.prepare"):
        offstep.attach(accelerator)
