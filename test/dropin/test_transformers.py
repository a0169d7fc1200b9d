import shutil

import pytest
import torch
import torch.distributed as dist
import transformers

import offstep
from ranks import on_ranks
from tiny import (
    ONE,
    ONE_GPU,
    assert_same_run,
    case,
    every_way,
    examples,
    has_gpus,
    llama,
    on_one,
    on_one_gpu,
    on_two,
    on_two_gpus,
)


def trainer_for(folder, model=None, **changes):
    arguments = {
        "use_cpu": not has_gpus(),
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.3,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-6,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_steps": 3,
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(str(folder), **arguments | changes)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or one process would use every GPU
    return transformers.Trainer(model or llama(), arguments, train_dataset=examples())


def log_of(trainer, **options):
    trainer.train(**options)
    if dist.is_initialized():
        dist.barrier()
    keys = ("loss", "grad_norm", "learning_rate")
    return [[row[key] for key in keys] for row in trainer.state.log_history if "loss" in row]


def matches_torch_across_a_resume(make, folder, kind=offstep.AdamW, **options):
    expected = log_of(make(folder / "torch"))
    first = offstep.attach(make(folder / "offstep"), **options)
    assert_same_run(log_of(first), expected)
    assert (folder / "offstep/checkpoint-3/optimizer-offstep/manifest.json").exists()
    for source in ("offstep", "torch"):
        resumed = offstep.attach(make(folder / "resumed"), **options)
        checkpoint = str(folder / source / "checkpoint-3")
        assert_same_run(log_of(resumed, resume_from_checkpoint=checkpoint), expected)
    assert isinstance(resumed.optimizer.optimizer, kind)
    return resumed


@every_way
def test_the_trainer_matches_torch_across_a_resume(world, options, tmp_path):
    trainer = matches_torch_across_a_resume(
        trainer_for, tmp_path, transfer=world.transfer, **options
    )
    is_wrapped = isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert is_wrapped == (world.size > 1 and not options)
    assert (trainer.optimizer.optimizer.stats()["collectives"] > 0) == ("shard" in options)


@on_two_gpus
@pytest.mark.parametrize("offload", [False, True])
def test_the_trainer_under_fsdp2_keeps_gradient_sync_on(world, offload, tmp_path):
    from torch.distributed.fsdp import FSDPModule

    def make(folder):
        config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
        return trainer_for(folder, fsdp=True, fsdp_config=config)

    trainer = matches_torch_across_a_resume(make, tmp_path, offload_gradients=offload)
    assert isinstance(trainer.model, FSDPModule)
    FSDPModule.set_requires_gradient_sync = None
    trainer.train()


@on_one_gpu
@pytest.mark.parametrize("kind", ["lora", "compiled", "checkpointed"])
def test_other_kinds_of_model_match_too(world, kind, tmp_path):
    import peft

    def make(folder):
        if kind == "lora":
            config = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=256)
            return trainer_for(folder, peft.get_peft_model(llama(), config))
        if kind == "compiled":
            return trainer_for(folder, torch_compile_backend="aot_eager")
        return trainer_for(folder, gradient_checkpointing=True)

    expected = log_of(make(tmp_path))
    trainer = offstep.attach(make(tmp_path), offload_gradients=True, overlap_forward=True)
    assert_same_run(log_of(trainer), expected)


@on_ranks(case(ONE), case(ONE_GPU))
def test_every_large_weight_is_overlapped_in_every_step_and_after_a_save(world, tmp_path):
    class Look(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            large = [param for param in model.parameters() if param.numel() >= 16384]
            pending.append({type(param) is not torch.nn.Parameter for param in large})

    llama(width=128, vocabulary=128).save_pretrained(tmp_path / "model")
    model, pending = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", use_kernels=False),
        [],
    )
    trainer = trainer_for(tmp_path, model)
    trainer.add_callback(Look())
    offstep.attach(trainer, offload_gradients=True, overlap_forward=True).train()
    assert pending == [{True}] * 6


@on_one
def test_trls_trainer_is_served(world, tmp_path):
    import datasets
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    data = datasets.Dataset.from_list([{"input_ids": x["input_ids"].tolist()} for x in examples()])

    def make(folder):
        steps = {
            "max_steps": 6,
            "save_steps": 3,
            "logging_steps": 1,
            "gradient_accumulation_steps": 2,
        }
        config = trl.SFTConfig(
            str(folder), use_cpu=True, bf16=False, learning_rate=0.01, max_grad_norm=0.3, **steps
        )
        return trl.SFTTrainer(llama(), config, train_dataset=data, processing_class=tokenizer)

    trainer = matches_torch_across_a_resume(make, tmp_path, offload_gradients=True)
    assert isinstance(trainer, trl.SFTTrainer)


@on_one
def test_a_resume_without_optimizer_state_raises_with_or_without_offstep(world, tmp_path):
    offstep.attach(trainer_for(tmp_path, max_steps=3)).train()
    with pytest.raises(ValueError, match="parameter groups"):
        trainer_for(tmp_path).train(resume_from_checkpoint=True)
    shutil.rmtree(tmp_path / "checkpoint-3/optimizer-offstep")
    with pytest.raises(ValueError, match="stands for the folder optimizer-offstep"):
        offstep.attach(trainer_for(tmp_path)).train(resume_from_checkpoint=True)
    (tmp_path / "checkpoint-3/optimizer.pt").unlink()
    with pytest.raises(FileNotFoundError, match="no optimizer or scheduler state"):
        offstep.attach(trainer_for(tmp_path)).train(resume_from_checkpoint=True)


@on_one
def test_a_folder_that_an_earlier_run_left_behind_is_not_resumed_from(world, tmp_path):
    offstep.attach(trainer_for(tmp_path, learning_rate=0.5)).train()
    expected = log_of(trainer_for(tmp_path))
    checkpoint = str(tmp_path / "checkpoint-3")
    found = log_of(offstep.attach(trainer_for(tmp_path)), resume_from_checkpoint=checkpoint)
    assert_same_run(found, expected)


@on_two
def test_what_would_train_wrongly_raises_by_the_first_step(world, tmp_path):
    for changes, options, message in [
        ({"optim": "sgd"}, {"step_in_backward": True}, 'clipping="running"'),
        ({}, {"offload_gradients": True}, "shard=True"),
        ({}, {"step_in_backward": True}, 'clipping="running"'),
        ({}, {"shard": True, "overlap_forward": True}, "FSDP2"),
        ({}, {"lr": 0.1}, "no option 'lr'"),
    ]:
        trainer = trainer_for(tmp_path, **changes)
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            offstep.attach(trainer, **options).train()
        assert trainer.state.global_step == 0
    with pytest.raises(TypeError, match="not a Linear"):
        offstep.attach(torch.nn.Linear(1, 1))


def peak_bytes():
    with open("/proc/self/status") as status:
        return 1024 * int(next(line for line in status if line.startswith("VmHWM")).split()[1])


@on_one
def test_saving_and_resuming_hold_no_second_copy_of_the_state(world, tmp_path):
    growth = []

    def watched(method):
        def run(*arguments):
            with open("/proc/self/clear_refs", "w") as reset:
                reset.write("5")
            before = peak_bytes()
            method(*arguments)
            growth.append(peak_bytes() - before)

        return run

    for steps in (1, 2):
        trainer = offstep.attach(trainer_for(tmp_path, llama(512, 30_000), max_steps=steps))
        for name in ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"):
            setattr(trainer, name, watched(getattr(trainer, name)))
        trainer.train(resume_from_checkpoint=steps == 2)
    state_bytes = trainer.optimizer.optimizer.stats()["host_bytes"]
    saved, loaded, saved_again = growth
    assert state_bytes > 160e6
    assert max(saved, saved_again, loaded - state_bytes) < 16e6
    shutil.rmtree(tmp_path)
