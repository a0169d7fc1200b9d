"""What offload-bench plan says of paging, activations and logits, and of other machines."""

import json
import sys

import pytest
import torch
import transformers

from commands import ROOT, attempt, bench_json, output_of
from offstep.__main__ import _parser
from test_plan import options_of, with_header


def config_of(kind, layers, width, inner, heads, key_heads, vocabulary, is_tied=False):
    return transformers.AutoConfig.for_model(
        kind,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=is_tied,
    )


MODELS = {
    "Llama-3-8B": config_of("llama", 32, 4096, 14336, 32, 8, 128256),
    "Qwen2.5-14B": config_of("qwen2", 48, 5120, 13824, 40, 8, 152064),
    "Llama-3-70B": config_of("llama", 80, 8192, 28672, 64, 8, 128256),
}
DESKTOP = ["--host-bandwidth=60", "--link=25"]
EXACT, IN_BACKWARD = "paged, offload_gradients", "paged, step_in_backward"


def write_header(folder, config):
    """The file that Transformers would save, without the weights."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tensors = {name: {"dtype": "BF16", "shape": x.shape} for name, x in model.named_parameters()}
    (folder / "model.safetensors").write_bytes(with_header(tensors))
    return folder


def verdict_of(*arguments):
    return " ".join(output_of("offload-bench", "plan", *arguments).split("\n\n")[-1].split())


@pytest.mark.parametrize("source", ["header", "config", "count"])
@pytest.mark.parametrize(
    ("name", "count", "gpu", "host", "tokens"),
    [
        ("Qwen2.5-14B", "14.77B", 12, 64, 2048),
        ("Llama-3-70B", "70.55B", 24, 320, 4096),
    ],
)
def test_a_model_far_larger_than_the_gpu_fits_only_paged_and_slowly(
    tmp_path, source, name, count, gpu, host, tokens
):
    if source == "header":
        write_header(tmp_path, MODELS[name])
    else:
        MODELS[name].save_pretrained(tmp_path)
    model = count if source == "count" else tmp_path
    flags = [f"--gpu-memory={gpu}GiB", f"--host-memory={host}GiB", f"--tokens={tokens}", *DESKTOP]
    rows = options_of(model, *flags, "--recompute")
    assert [key for key, row in rows.items() if row["fits"]] == [("int8 moments", IN_BACKWARD)]
    row = rows["int8 moments", IN_BACKWARD]
    assert row["host_bytes"] <= (host - 4) << 30
    assert row["iteration_ratio"] > 1.1
    verdict = verdict_of(model, *flags, "--recompute")
    for condition in ("int8", "checkpointing", "running", "Accumulating", f"{tokens} tokens"):
        assert condition in verdict
    assert "because of the activations" in verdict_of(model, *flags)
    assert "it needs" in verdict_of(model, *flags, "--recompute", "--accumulation=2")


def test_memory_is_within_a_tenth_of_a_real_llamas(tmp_path):
    models = {
        "logits": config_of("llama", 4, 256, 896, 4, 1, 4096),
        "blocks": config_of("llama", 6, 256, 896, 4, 1, 256),
        "tied": config_of("llama", 4, 256, 896, 4, 1, 8192, is_tied=True),
    }
    for name, config in models.items():
        config.save_pretrained(tmp_path / name)
    as_the_largest = {"moments": "int8", "step_in_backward": True, "clipping": "running"}
    cases = [
        ("logits", 128, as_the_largest, {"recompute": True}),
        ("logits", 16, {}, {"recompute": True}),
        ("logits", 512, {}, {"activations": True}),
        ("tied", 16, {}, {}),
        ("blocks", 512, {}, {}),
        ("blocks", 512, {}, {"recompute": True}),
        ("blocks", 512, {}, {"recompute": True, "activations": True}),
        ("blocks", 512, {}, {"lora_rank": 8}),
    ]
    buckets = {"bucket_bytes": 16384}  # scaled down with the model
    runs = [
        {"folder": str(tmp_path / name), "tokens": tokens, "options": options | buckets, **more}
        for name, tokens, options, more in cases
    ]
    script = [sys.executable, ROOT / "test/tools/paged_llama.py", json.dumps(runs)]
    measured = json.loads(output_of(ROOT / "tools/dev", "sim", *script))
    ratios = []
    for run, found in zip(runs, measured, strict=True):
        flags = [f"--tokens={run['tokens']}", "--bucket-bytes=16384", *DESKTOP]
        flags += ["--recompute"] * ("recompute" in run)
        flags += ["--page-activations"] * ("activations" in run)
        flags += [f"--trainable={found['trained']}"] * ("lora_rank" in run)
        wanted = (
            ("int8 moments", IN_BACKWARD) if "moments" in run["options"] else ("default", EXACT)
        )
        row = options_of(run["folder"], *flags)[wanted]
        ratios += [row[key] / found[key] for key in ("peak_gpu_bytes", "host_bytes")]
    assert ratios == pytest.approx([1] * len(ratios), abs=0.1)


def test_a_chunked_loss_is_named_when_the_logits_are_what_does_not_fit(tmp_path):
    MODELS["Llama-3-8B"].save_pretrained(tmp_path)
    flags = [tmp_path, "--gpu-memory=24GB", "--host-memory=96GB", "--recompute", *DESKTOP]
    large = [*flags, "--tokens=16384"]
    row = options_of(*large)["default", EXACT]
    assert (row["fits"], row["shortage"]) == (False, "logits")
    assert row["logit_bytes"] == 14 * 16384 * 128256
    assert "With a chunked loss" in verdict_of(*large)
    assert options_of(*large, "--chunked-loss")["default", EXACT]["fits"]
    assert "chunked" not in verdict_of(*flags)


def test_a_frozen_model_takes_host_memory_only_when_it_is_paged():
    rows = options_of("8B", "--trainable=40M", *DESKTOP)
    plain, paged = rows["default", "plain"], rows["default", EXACT]
    assert plain["host_bytes"] == pytest.approx(8 * 40e6, rel=0.01)
    assert plain["gpu_bytes"] == 2 * 8e9 + 4 * 40e6
    assert paged["host_bytes"] == pytest.approx(2 * 8e9 + 8 * 40e6, rel=0.01)
    assert paged["gpu_bytes"] < 2e9


def test_paged_weights_cross_a_slow_link_in_each_forward_and_again_in_each_backward(tmp_path):
    MODELS["Llama-3-8B"].save_pretrained(tmp_path)
    flags = ["--trainable=1M", "--tokens=1", "--host-bandwidth=60", "--link=1", "--accumulation=3"]
    row = options_of(tmp_path, *flags)["default", EXACT]
    weights, ends = 2 * 8.03, 2 * 2 * 128256 * 4096 / 1e9
    assert row["iteration_seconds"] == pytest.approx(3 * (2 * weights - ends), rel=0.01)
    assert row["bound"] == "link"


def test_the_top_level_and_the_first_rows_never_page():
    plan = bench_json("plan", "8B", "--gpu-memory=12GB", "--host-memory=128GB", "--recompute")
    assert (plan["mode"], plan["fits"]) == ("plain", False)
    assert [row["mode"].startswith("paged") for row in plan["options"]] == [False] * 18 + [
        True
    ] * 12
    assert plan["options"][18]["fits"]


def test_a_config_alone_gives_what_the_files_do_and_a_count_says_what_it_assumed(tmp_path):
    from_files = bench_json("plan", write_header(tmp_path, MODELS["Llama-3-8B"]), *DESKTOP)
    MODELS["Llama-3-8B"].save_pretrained(tmp_path)
    from_config = bench_json("plan", tmp_path / "config.json", *DESKTOP)
    assert from_config["params"] == from_files["params"] == 8_030_261_248
    shape = {"layers": 32, "width": 4096, "inner_width": 14336, "vocabulary": 128256}
    assert from_config["shape"] == from_files["shape"] == shape | {"assumed": False}
    assert "Assumed shape" in output_of("offload-bench", "plan", "8B", *DESKTOP)
    assumed = bench_json("plan", "8.03B", *DESKTOP)["options"][18]["peak_gpu_bytes"]
    assert assumed == pytest.approx(from_config["options"][18]["peak_gpu_bytes"], rel=0.1)


@pytest.mark.parametrize("kind", ["mixtral", "gpt2"])
def test_a_config_that_does_not_give_the_tensors_is_refused(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    for path in (tmp_path, tmp_path / "config.json"):
        done = attempt("offload-bench", "plan", path)
        assert (done.returncode, "parameter count" in done.stderr) == (2, True)


@pytest.mark.parametrize("size", ["24GB", "24GiB", "24g", "24 gb", "24576MB", "0.0234375T"])
def test_memory_is_given_as_it_is_sold(size):
    plan = bench_json("plan", "8B", f"--gpu-memory={size}", f"--host-memory={size}", *DESKTOP)
    assert (plan["total_gpu_bytes"], plan["free_host_bytes"]) == (24 << 30, 20 << 30)


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu-memory=24",
        "--gpu-memory=nanGB",
        "--host-memory=-1GB",
        "--host-memory=64GBs",
        "--trainable=0",
        "--trainable=9B",
        "--page-activations --ranks=2",
    ],
)
def test_a_bad_flag_is_named(flags):
    done = attempt("offload-bench", "plan", "8B", *flags.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert flags.split()[0].partition("=")[0] in done.stderr


def test_the_verdict_names_the_host_if_paged_activations_fill_it():
    machine = ["--gpu-memory=12GB", "--host-memory=64GB", *DESKTOP]
    verdict = verdict_of("14B", *machine, "--page-activations")
    assert "of host memory" in verdict and "--recompute" in verdict


def test_a_small_budget_for_gradients_lowers_the_peak():
    usual, small = (
        options_of("8B", "--tokens=16", *DESKTOP, *flags)["default", EXACT]["peak_gpu_bytes"]
        for flags in ([], ["--gpu-gradient-bytes=1MB"])
    )
    assert 0.9e9 < usual - small < 1.3e9  # about the largest gradient


def test_a_size_may_be_two_words_and_only_memory_is_counted_as_it_is_sold():
    def plan(words):
        return bench_json("plan", "8B", *words.split(), *DESKTOP)

    apart = plan("--gpu-memory 24 GiB --host-memory=128 g --gpu-gradient-bytes 1 GB --recompute")
    assert (apart["total_gpu_bytes"], apart["free_host_bytes"]) == (24 << 30, 124 << 30)
    assert "--gpu-gradient-bytes=1000000000" in apart["flags"]
    assert f"--bucket-bytes={4 << 20}" in plan("--bucket-bytes 4 Mi --host-memory 1T")["flags"]


def test_each_rate_says_where_it_came_from():
    def sources(*flags):
        return [rate["source"] for rate in bench_json("plan", "1M", *flags)["rates"].values()]

    assert sources() == ["assumed"] * 3 + ["measured"] * 2
    given = ["--tflops=9", "--gpu-bandwidth=9", "--ranks=2", *DESKTOP]
    assert sources(*given) == ["given"] * 4 + ["assumed"] * 2
    printed = output_of("offload-bench", "plan", "1M", "--link=12.5")
    assert "Link: 12.5 GB/s, given" in printed and "140 TFLOP/s, assumed" in printed


@pytest.mark.parametrize(
    ("job", "flags"),
    [
        ("8B --gpu-memory=80GB --host-memory=96GB", "--offload-gradients --overlap-forward"),
        ("8B --gpu-memory=12GB --host-memory=96GB", "--page"),
        ("8B --gpu-memory=12GB --host-memory=56GB", "--page --moments=int8"),
        ("8B --gpu-memory=40GB --host-memory=96GB --ranks=2", "--shard --offload-gradients"),
        ("70B --gpu-memory=24GB --host-memory=192GB --trainable=200M", "--page"),
        ("70B --gpu-memory=24GB --host-memory=64GB", None),
    ],
)
def test_it_ends_with_flags_that_the_launcher_takes(job, flags):
    words = [*job.split(), "--recompute", *DESKTOP]
    assert bench_json("plan", *words)["flags"] == (flags and flags.split())
    last = output_of("offload-bench", "plan", *words).splitlines()[-1].strip()
    assert (last == f"python -m offstep {flags} COMMAND...") == bool(flags)
    assert vars(_parser().parse_args((flags or "").split())) or not flags


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("70B --trainable=40M --gpu-memory=24GB --host-memory=64GB", "with the frozen weights"),
        ("1B --gpu-memory=80GB --host-memory=96GB", "own AdamW would also fit"),
        ("8B --gpu-memory=16GB --host-memory=64GB", "leaves little host memory"),
        ("8B --gpu-memory=24GB --host-memory=96GB --tokens=4k", "4096 tokens"),
        ("8B --gpu-memory=40GB --host-memory=96GB --ranks=2", "leave out DDP"),
    ],
)
def test_the_verdict_says_what_a_user_would_otherwise_learn_too_late(job, words):
    verdict = verdict_of(*job.split(), "--recompute", *DESKTOP)
    assert words in verdict and ("also fit" in verdict) == ("also fit" in words)
