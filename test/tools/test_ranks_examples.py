"""The examples for several ranks, under their real launchers, and the real NCCL's interface."""

import re
import sys
from pathlib import Path

import pytest

from commands import BUILD, ROOT, output_of


def losses_in(printed, ranks):
    found = re.findall(r"rank \d: held-out loss ([\d.]+) -> ([\d.]+)", printed)
    assert len(found) == ranks
    assert len(set(found)) == 1
    return tuple(map(float, found[0]))


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_mpi_example_trains_to_the_same_weights_on_every_rank(ranks):
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader"]
    program = [BUILD / "test/language_model_mpi", ROOT / "LICENSE"]
    before, after = losses_in(output_of(*launcher, "-n", ranks, *program), ranks)
    assert after < 0.42 * before


@pytest.mark.parametrize("stage", [2, 3])
def test_the_real_model_is_fine_tuned_under_torchrun(stage):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = [ROOT / "docs/examples/finetune_ranks.py", "--steps=2", "--tokens=8"]
    before, after = losses_in(
        output_of(*launcher, *script, f"--stage={stage}", GLOO_SOCKET_IFNAME="lo"), 2
    )
    assert after < before


def test_offsteps_declarations_are_nccls_own(tmp_path):
    headers = [h for entry in sys.path for h in Path(entry).glob("nvidia/*/include/nccl.h")]
    header = [*headers, Path("/usr/local/cuda/include/nccl.h")][0]
    # nccl.h needs only two types from CUDA's headers.
    for name in re.findall(r"#include <(cuda\w*\.h)>", header.read_text()):
        (tmp_path / name).write_text(
            "#include <stddef.h>\ntypedef void *cudaStream_t, *cudaEvent_t;\n"
        )
    source = (ROOT / "gpu/nccl_collectives.cpp").read_text()
    calls = re.findall(r'bind\("(nccl\w+)", calls\.(\w+)\)', source)
    assert len(calls) == 15
    names = ["Success", "InProgress", "Uint8", "Float16", "Float32", "Bfloat16", "Sum"]
    names.append("ScalarHostImmediate")
    facts = [
        *(f"int(nccl{name}) == k{name}" for name in names),
        *(f"alike(&{symbol}, Calls().{field})" for symbol, field in calls),
        *(
            f"offsetof(ncclConfig_t, {field}) == offsetof(Config, {field})"
            for field in ("size", "magic", "version", "blocking")
        ),
        "ncclConfig_t(NCCL_CONFIG_INITIALIZER).magic == Config().magic",
        "NCCL_VERSION(2, 14, 0) == kOldestVersion",
    ]
    (tmp_path / "check.cpp").write_text(f"""
        #include "{header}"
        #include "gpu/nccl_abi.h"
        #include <type_traits>
        using namespace offstep::gpu::nccl;
        template <class R, class... A, class S, class... B>
        constexpr bool alike(R (*)(A...), S (*)(B...)) {{
          return sizeof(R) == sizeof(S) && ((sizeof(A) == sizeof(B)) && ...) &&
                 ((std::is_pointer_v<A> == std::is_pointer_v<B>) && ...);
        }}
        {"".join(f"static_assert({fact});" for fact in facts)}
    """)
    output_of(
        "c++", "-std=c++20", "-fsyntax-only", f"-I{tmp_path}", f"-I{ROOT}", tmp_path / "check.cpp"
    )
