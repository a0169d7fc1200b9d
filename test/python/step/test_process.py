"""What offstep does to the process that hosts it. Each of these gets a process of its own."""

import os
import shutil
import subprocess
import sys

import pytest

from support import python

PRELUDE = """
        import gc, os, sys, time, torch, offstep

        def status(key):
            line = next(line for line in open("/proc/self/status") if line.startswith(key + ":"))
            return line.split()[1]

        def bytes_of(key):
            return 1024 * int(status(key))

        def make(count, tensors=1):
            params = [torch.ones(count, dtype=torch.bfloat16) for _ in range(tensors)]
            for param in params:
                param.requires_grad_().grad = torch.ones_like(param)
            return params
"""


def check(script, **environment):
    # Otherwise glibc keeps freed tensors of up to 32 MB, and the resident size wanders with them.
    environment["MALLOC_MMAP_THRESHOLD_"] = "131072"
    assert python(PRELUDE + script + '\n        print("done")', **environment).endswith("done\n")


@pytest.mark.parametrize(("transfer", "bytes_each"), [("stream", 8), ("in_place", 4)])
def test_peak_memory_is_as_promised_and_as_reported_also_while_saving(transfer, bytes_each):
    check(f"""
        warm = offstep.AdamW(make(20000), transfer="{transfer}", max_grad_norm=1)
        warm.step()
        torch.save(warm.state_dict(), os.devnull)
        params = make(33_333_333, 3)
        before = bytes_of("VmRSS")
        optimizer = offstep.AdamW(params, transfer="{transfer}", max_grad_norm=1)
        for _ in range(2):
            optimizer.step()
            torch.save(optimizer.state_dict(), os.devnull)
        peak, reported = bytes_of("VmHWM") - before, optimizer.stats()["host_bytes"]
        assert peak <= 1.05e8 * {bytes_each}, peak
        assert abs(peak / reported - 1) < 0.05, (peak, reported)
    """)


@pytest.mark.parametrize("ending", ["optimizer.close(); kept.append(optimizer)", "del optimizer"])
def test_thirty_optimizers_leave_memory_threads_and_hooks_flat(ending):
    check(f"""
        model, kept, seen = torch.nn.Linear(1500, 1500), [], []
        torch.optim.SGD(model.parameters())  # torch's first optimizer is caught in a cycle
        gc.disable()
        for turn in range(30):
            mode = dict(transfer="stream", offload_gradients=turn % 2)
            optimizer = offstep.AdamW(model.parameters(), **mode)
            optimizer.overlap_forward(model)
            model(torch.ones(1500)).sum().backward()
            optimizer.step()
            model.zero_grad()
            {ending}
            seen.append((bytes_of("VmRSS"), int(status("Threads"))))
            assert not model._forward_pre_hooks and not model.weight._post_accumulate_grad_hooks
            assert not torch.nn.modules.module._global_forward_pre_hooks
            assert type(model.weight) is torch.nn.Parameter
        assert seen[-1][0] < seen[3][0] + 15e6, seen  # one optimizer takes 36 MB
        assert seen[-1][1] <= seen[3][1] + os.cpu_count(), seen
    """)


@pytest.mark.parametrize("count", [10_000_000, 100_000_000])
def test_saving_and_loading_take_a_few_megabytes_whatever_the_size(count, tmp_path):
    check(f"""
        optimizer = offstep.AdamW(make({count}), threads=64)
        optimizer.step()
        wider = offstep.AdamW(make({count}), moments="fp32")
        wider.step()
        before = bytes_of("VmRSS")
        optimizer.save("{tmp_path}")
        optimizer.load("{tmp_path}")
        wider.load("{tmp_path}")
        optimizer.state_dict(), wider.state_dict()
        assert bytes_of("VmHWM") - before < 24e6, bytes_of("VmHWM") - before
    """)
    shutil.rmtree(tmp_path)


def test_an_optimizer_that_is_never_closed_is_quiet_at_exit():
    script = """import torch, offstep
model = torch.nn.Linear(3, 3)
optimizer = offstep.AdamW(model.parameters(), offload_gradients=True)
model(torch.ones(3)).sum().backward()
optimizer.step()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_removing_parameters_does_not_keep_the_old_state():
    check("""
        optimizer = offstep.AdamW(make(10_000_000) + make(10, 6))
        optimizer.step()
        before = bytes_of("VmRSS")
        for _ in range(5):
            optimizer.param_groups[0]["params"].pop()
            optimizer.step()
        assert bytes_of("VmRSS") < before + optimizer.stats()["host_bytes"] / 2
    """)


def test_a_forked_data_loader_works_and_does_not_inherit_the_state():
    check("""
        params = make(25_000_000)
        optimizer = offstep.AdamW(params, transfer="stream")
        optimizer.step()
        parent = bytes_of("RssAnon")

        class Sizes(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                try:
                    optimizer.state_dict()
                except RuntimeError as error:
                    assert "fork" in str(error) or "closed" in str(error)
                    optimizer.close()
                    return bytes_of("RssAnon")

        loader = torch.utils.data.DataLoader(Sizes(), num_workers=2, multiprocessing_context="fork")
        for child in loader:
            optimizer.step()
            assert child < parent - 0.9 * optimizer.stats()["host_bytes"]
        assert optimizer.state[params[0]]["step"] == 5
    """)


def test_an_optimizer_made_before_a_fork_trains_in_the_child():
    check("""
        torch.set_num_threads(1)
        busy = offstep.AdamW(make(1_000_000))
        busy.step()
        params = make(1_000_000)
        optimizer = offstep.AdamW(params, lr=0.5, weight_decay=0)
        if (child := os.fork()) == 0:
            optimizer.step()
            optimizer.close()
            os._exit(int(abs(params[0].float().mean() - 0.5) > 0.01))
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_stepping_leaves_modes_affinity_and_signals_alone_and_loads_no_cuda():
    python("""
        import os, struct, torch

        def surroundings():
            signals = [l for l in open("/proc/thread-self/status") if l[:6] in ("SigBlk", "SigIgn")]
            caught = next(l for l in open("/proc/self/status") if l.startswith("SigCgt"))
            libraries = {l.split()[-1] for l in open("/proc/self/maps") if "libcuda.so" in l}
            denormal = struct.pack("d", struct.unpack("d", struct.pack("Q", 3))[0] * 2)
            ordinary = int(caught.split()[1], 16) & 0x7FFFFFFF  # glibc keeps two more for threads
            return signals, ordinary, libraries, os.sched_getaffinity(0), denormal

        param = torch.ones(1_000_000, requires_grad=True)
        param.grad = torch.ones_like(param)
        torch.optim.AdamW([param]).step()
        before = surroundings()
        import offstep
        offstep.AdamW([param], transfer="stream", max_grad_norm=1).step()
        assert surroundings() == before
    """, PATH="")  # fmt: skip


def test_threads_follow_the_affinity_mask_and_not_openmp():
    script = "import offstep, torch; print(offstep.AdamW([torch.ones(1)]).stats()['threads'])"
    assert python(script, OMP_NUM_THREADS="1") == python(script, OMP_NUM_THREADS="3")
    one_cpu = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); "
    assert python(one_cpu + script) == "1\n"


def test_the_environment_caps_the_instruction_set_and_sets_the_threads():
    script = """
        stats = offstep.AdamW(make(1)).stats()
        assert (stats["simd_target"], stats["threads"]) == ("baseline", 3)
    """
    check(script, OFFSTEP_SIMD="baseline", OFFSTEP_THREADS="3")


def test_under_any_limit_on_address_space_a_step_is_right_or_is_refused_and_can_be_repeated():
    check("""
        import resource, warnings

        def attempt(megabytes):
            params = make(300_000)
            optimizer = offstep.AdamW(params, lr=0.5, weight_decay=0, transfer="stream", threads=4)
            resource.setrlimit(resource.RLIMIT_AS, (bytes_of("VmSize") + (megabytes << 20), -1))
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                try:
                    optimizer.step()
                    refused = False
                except (OSError, MemoryError):
                    refused = True
                resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
                if refused:
                    optimizer.step()
            threads = optimizer.stats()["threads"]
            assert len(said) == (threads < 4) and (params[0] - 0.5).abs().max() < 0.01
            return 10 * refused + threads

        torch.set_num_threads(1)
        torch.optim.AdamW(make(1)).step()  # imports what a step needs
        outcomes = set()
        for megabytes in [*range(5, 100, 9), *range(100, 500, 40), 2000]:
            if (child := os.fork()) == 0:
                os._exit(20 + attempt(megabytes))
            outcomes.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) - 20)
        assert min(outcomes) == 1 and 4 in outcomes and max(outcomes) > 10, outcomes
        assert max(outcomes) <= 14, outcomes
    """)


def test_a_child_trains_with_its_own_workers_while_its_parents_sleep():
    check("""
        torch.set_num_threads(1)
        kept = offstep.AdamW(make(300_000), threads=4)
        kept.step()
        time.sleep(0.1)
        if (child := os.fork()) == 0:
            optimizer = offstep.AdamW(make(300_000), threads=4)
            for _ in range(50):
                optimizer.step()
            os._exit(int(optimizer.state_dict()["state"][0]["step"]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 50
    """)


def test_idle_threads_sleep():
    check("""
        def wakings():
            total = 0
            for task in os.listdir("/proc/self/task"):
                fields = dict(line.split(":", 1) for line in open(f"/proc/self/task/{task}/status"))
                if "offstep" in fields["Name"]:
                    total += 1 + int(open(f"/proc/self/task/{task}/stat").read().split()[13])
                    total += int(fields["voluntary_ctxt_switches"])
            return total

        optimizer = offstep.AdamW(make(1_000_000), transfer="stream")
        optimizer.step()
        time.sleep(1)
        before = wakings()
        time.sleep(0.5)
        assert wakings() == before > 0
    """)


def test_ctrl_c_at_any_moment_leaves_whole_steps():
    check("""
        import random, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        params = make(2_000_000) + make(10, 3)
        optimizer = offstep.AdamW(params, transfer="stream", bucket_bytes=1 << 18)
        optimizer.step()
        random.seed(0)
        for _ in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 8e-3), 0.5)
                while True:
                    optimizer.step()
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
        state = optimizer.state_dict()["state"]

        others = make(2_000_000) + make(10, 3)
        unbroken = offstep.AdamW(others)
        for _ in range(int(state[0]["step"])):
            unbroken.step()
        expected = others, unbroken.state_dict()["state"]
        torch.testing.assert_close((params, state), expected, rtol=0, atol=0)
    """)


def test_the_interpreter_exits_in_mid_step():
    check("""
        import threading
        model = torch.nn.ParameterList(make(50_000_000))
        overlapped = offstep.AdamW(model.parameters(), transfer="stream", offload_gradients=True)
        overlapped.overlap_forward(model)
        model[0].grad = torch.ones_like(model[0])

        # Only the library's call: a daemon thread that is inside any torch function aborts at exit.
        def train(optimizer=offstep.AdamW(make(20_000_000), offload_gradients=True)):
            optimizer.step()
            request = offstep._native.abi.StepOptions(keep_gradients=True)
            stepping.set()
            while True:
                optimizer._session.engine.call("step", request)

        stepping = threading.Event()
        threading.Thread(target=train, daemon=True).start()
        stepping.wait()
        overlapped.step()
    """)
