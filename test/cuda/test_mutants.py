"""The tests bite: without any one wait, or hold on a gradient, one of them fails."""

import inspect
import re

import pytest

import mutants
from ranks import World, run_on_ranks

# What waits, orders streams, or keeps a gradient's memory from being used again.
GUARDS = re.compile(
    r'synchronize\(|wait_(stream|event)\(|record_stream\(|"(before_use|before_gradient_write|wait)"'
    r"|(?<!torch\.)cuda\.(\w*current_stream|on_stream|before_pinning|await|follow|keep_for|finish_work)|\._announce_streams\("
    r"|\.wait_for\w*\(|\.wait\b(?![(\w])|finish\(\)|0\)\(\)|\._release\("
    r"|\._(stall_for|block_on|wait_for_paged)\(|(device_steps|transfer)\.wait\(|broadcast\(.*\)\(\)"
    r"|_held\.append\(|request\.held =|gradient(\.detach\(\))?\.clone\("
)


def run_mutated(world, number, folder):
    mutant = mutants.MUTANTS[number]
    mutants.apply(mutant)
    (folder / "applied").touch()
    takes_world = "world" in inspect.signature(mutant.test).parameters
    mutant.test(*[world] * takes_world, *mutant.arguments)


@pytest.mark.parametrize("number", range(len(mutants.MUTANTS)), ids=map(str, mutants.MUTANTS))
def test_a_test_fails_without(number, tmp_path):
    size = 1 + ("world" in inspect.signature(mutants.MUTANTS[number].test).parameters)
    world = World("cuda", "auto", size, timeout_seconds=10)
    with pytest.raises(pytest.fail.Exception) as failure:
        for _ in range(5):  # on a busy machine, a race can go the harmless way
            run_on_ranks(run_mutated, world=world, number=number, folder=tmp_path)
    assert (tmp_path / "applied").exists(), failure.value
    assert not re.search("(Name|Type|Attribute|Syntax)Error", str(failure.value)), failure.value
    assert re.search("Error|Failed|-11", str(failure.value)), failure.value


def test_every_guard_in_the_package_has_a_mutant():
    covered = {(path, number) for path, _, number in map(mutants.locate, mutants.MUTANTS)}
    missing = [
        f"{path.name}:{number}: {line.strip()}"
        for path in mutants.PACKAGE.rglob("*.py")
        if path.name != "abi.py"
        # gloo is for host memory, where a missing wait fails any test on ranks.
        for number, line in enumerate(path.read_text().split("class Gloo")[0].splitlines(), 1)
        if GUARDS.search(line) and (path, number) not in covered
    ]
    assert not missing
