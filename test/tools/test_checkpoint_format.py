"""docs/checkpoints.md, checked with other people's readers."""

import json

import torch
import xxhash
from safetensors import safe_open

import offstep


def test_the_files_are_standard_safetensors_and_json_with_xxh3_checksums(tmp_path):
    kinds = [((3,), torch.bfloat16), ((700, 500), torch.float32), ((), torch.float16)]
    params = [torch.randn(shape).to(dtype).requires_grad_() for shape, dtype in kinds]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = offstep.AdamW(params, master_weights=True, amsgrad=True)
    optimizer.step()
    optimizer.save(tmp_path)

    raw = (tmp_path / "manifest.json").read_bytes()
    manifest = json.loads(raw)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(raw[48:])
    path = tmp_path / f"offstep-{manifest['generation']}-0.safetensors"
    data, size = path.read_bytes(), manifest["chunk_bytes"]
    digests = [xxhash.xxh3_64_hexdigest(data[at : at + size]) for at in range(0, len(data), size)]
    assert len(digests) == 5
    assert manifest["shards"][0]["checksums"] == "".join(digests)

    with safe_open(path, "pt") as shard:
        found = {key: shard.get_tensor(key) for key in shard.keys()}  # noqa: SIM118
    state = optimizer.state_dict()["state"]
    expected = {f"{i}.{k}": v.flatten() for i in state for k, v in state[i].items() if k != "step"}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [tensor["step"] for tensor in manifest["tensors"]] == [1, 1, 1]
