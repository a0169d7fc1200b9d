import gzip
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from commands import ROOT, attempt, output_of
from finetune.__main__ import train
from finetune.text import InputError, read_text

TEXT = "Naïve café, 日本語.\n\n\tA second paragraph, in plain letters.\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [(e, m) for e in ("utf-8", "utf-16-le", "utf-16-be") for m in ("", "\ufeff")]
    + [("utf-32-le", "\ufeff"), ("utf-32-be", "\ufeff")],
)
def test_text_is_read_as_people_save_it(tmp_path, encoding, mark, line_end):
    path = tmp_path / "my notes.txt"
    path.write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "text", ["∀x∈R: x² ≥ 0\n" * 99, "“Для”\n" * 99, "plain\n" * 50_000 + "é"], ids=len
)
def test_unusual_text_is_not_mistaken_for_another_encoding(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        *(
            (contents, "is not plain text in UTF-8 or UTF-16. Save it as UTF-8")
            for contents in (
                ((ROOT / "LICENSE").read_text() + "café").encode("cp1252"),
                TEXT.encode("utf-16")[:-1],
                (ROOT / "docs/step.png").read_bytes()[:4000],
                "héllo\n".encode("cp1252"),
                b"a\0\0b",
                b"\xff\xfe" + TEXT[:5].encode("utf-16-be") + b"\0\n",
                gzip.compress(TEXT.encode(), mtime=0),
                b"%PDF-1.7",
            )
        ),
        (b"\xef\xbb\xbf \r\n", "empty"),
    ],
    ids=lambda value: repr(value[:10]),
)
def test_what_is_not_text_is_refused_with_the_cause(tmp_path, contents, message):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "file")


def test_a_real_model_learns_on_the_simulated_gpu(tmp_path):
    (tmp_path / "a licence.txt").write_text(
        (ROOT / "LICENSE").read_text(), "utf-16", newline="\r\n"
    )
    run = [ROOT / "tools/dev", "run", "--text", "a licence.txt", "--steps", 4]
    printed = output_of(ROOT / "tools/dev", "sim", *run, cwd=tmp_path)
    before, after = map(float, re.search(r"held-out loss +(\S+) -> (\S+)", printed).groups())
    assert after < before - 0.02
    assert "4.00x the model" in printed
    assert "0.82 GB down, 0.66 GB up, on the cuda backend" in printed
    assert re.search("GPU +simulated", printed)


def test_a_real_model_learns_while_it_is_paged():
    run = [ROOT / "tools/dev", "run", "--page", "--text", ROOT / "LICENSE", "--steps", 4]
    printed = output_of(ROOT / "tools/dev", "sim", *run)
    before, after = map(float, re.search(r"held-out loss +(\S+) -> (\S+)", printed).groups())
    assert after < before - 0.02
    assert 4 <= float(re.search(r"(\S+)x the model", printed)[1]) < 4.2
    assert re.search("paged +164 MB of weights through 96 MB on the device", printed)


@pytest.mark.parametrize("page", [False, True])
def test_a_run_that_is_saved_and_resumed_ends_with_the_bits_of_an_unbroken_one(
    tmp_path, capsys, page
):
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(
        tmp_path / "m"
    )
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "m")

    def run(steps, resume, save):
        train(str(tmp_path / "m"), (ROOT / "LICENSE").read_text(), steps, resume, save, page)
        return [load_file(path) for path in sorted(save.glob("*.safetensors"))]

    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    unbroken.mkdir()
    broken.mkdir()
    expected = run(3, None, unbroken)
    run(2, None, broken)
    assert len(expected) == 2
    torch.testing.assert_close(run(1, broken, broken), expected, rtol=0, atol=0)
    assert capsys.readouterr().out.count("step    3/3") == 2
    with pytest.raises(InputError, match=r"cannot resume: .*manifest\.json"):
        run(1, tmp_path, broken)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing"], "cannot read missing"),
        (["--text", "short"], "at least 384"),
        (["--resume", "missing"], "no folder missing"),
        (["--save", "short"], "cannot write in short"),
        (["--steps", "0"], "--steps"),
    ],
)
def test_a_mistake_is_reported_without_a_traceback(tmp_path, arguments, message):
    (tmp_path / "short").write_text("Too short.")
    done = attempt(ROOT / "tools/dev", "run", *arguments, cwd=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
