"""The torch backend: its suites under mpiexec, its failures, and the torch-lm job."""

import json
import sys

import harness
import numpy as np
import pytest
from harness import cli, program, suite
from reference import read_weights, same_bits

DEEPSPEED = {"DS_ACCELERATOR": "cpu"}
# Tests of torch's suite that its own conditions do not skip here, with the reason that they cannot pass.
EXCLUDED = json.loads((harness.TESTS / "data/torch-exclusions.json").read_text())


@pytest.fixture(autouse=True)
def _torch():
    harness.need_module("torch")


def script(tmp_path, text, ranks=2, **options):
    (tmp_path / "script.py").write_text(
        "import os, signal, sys, time\nimport torch\nimport torch.distributed as dist\n" + text
    )
    return program(ranks, tmp_path / "script.py", **options)


@pytest.mark.parametrize("ranks", [2, 4])
def test_training_matches_one_process(tmp_path, ranks):
    suite(tmp_path, ranks, "test_torch_backend.py", "-k", "not deepspeed and not megatron")


@pytest.mark.parametrize("peer", ["deepspeed", "megatron"])
def test_unpatched_peers(tmp_path, peer):
    harness.need_module(peer)
    suite(tmp_path, 2, "test_torch_backend.py", "-k", peer, "--mpicoll-timeout=200", env=DEEPSPEED)


@pytest.mark.parametrize("ranks", [2, 3])
def test_torchs_own_suite(ranks):
    harness.need_module("expecttest")
    # Its timeout tests break a communicator on purpose, so the job ends through MPI_Abort.
    outcome = program(ranks, "torch_suite.py", json.dumps(list(EXCLUDED)), deadline=600)
    assert outcome.out.rstrip().endswith("}"), outcome.err
    outcomes = json.loads(outcome.out.splitlines()[-1])
    assert {name: text for name, text in outcomes.items() if text.startswith("failed")} == {}
    passed = sum(text == "passed" for text in outcomes.values())
    harness.inner_counts.update(passed=passed)
    assert passed >= 93


def test_importing_torch_registers_the_backend_and_little_else():
    code = (
        "import sys, torch; assert torch.distributed.Backend.MPICOLL; "
        "print(sorted(m for m in sys.modules if 'mpi' == m[:3]))"
    )
    assert (
        harness.run([sys.executable, "-c", code]).ok().out == "['mpicoll', 'mpicoll.errors', 'mpicoll.torch_entry']\n"
    )


def test_torchs_own_backends_meet_over_mpi(tmp_path):
    text = (
        'dist.init_process_group("gloo", "mpi://")\nx = torch.ones(1)\ndist.all_reduce(x)\n'
        'assert x == 2 and os.environ["RANK"] == str(dist.get_rank())'
    )
    script(tmp_path, text + "\ndist.destroy_process_group()").ok()


def test_torchrun_is_told_how_to_launch(tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29617",
    ]
    outcome = script(tmp_path, 'dist.init_process_group("mpicoll")', launcher=launcher)
    assert outcome.status != 0 and "mpiexec -n 2 python" in outcome.err


@pytest.mark.parametrize(
    ("action", "words"), [("time.sleep(60)", "rank 1 is slow"), ("os.kill(os.getpid(), 9)", "rank 1 has died")]
)
def test_a_rank_that_skips_a_step_or_dies_is_named(tmp_path, action, words):
    text = f"""
import datetime
dist.init_process_group("mpicoll")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
dist.barrier()
dist.group.WORLD.comm.timeout = 2
if dist.get_rank() == 1:
    {action}
model(torch.ones(2)).sum().backward()
"""
    outcome = script(tmp_path, text, launcher=harness.shielded(2), deadline=50)
    assert outcome.status != 0 and words in outcome.err, outcome.err


def test_the_language_model_job(tmp_path):
    """DDP on 2 ranks without a break, against FSDP2 that resumes from DDP's checkpoint on another rank count."""
    harness.need_module("transformers")
    (tmp_path / "text.txt").write_text("The ranks agree on every call before any array is written. " * 40)
    flags = ["torch-lm", "--data", tmp_path / "text.txt", "--batch", 3, "--context", 16, "--lr", 2e-4, "--json"]
    resumable, options = [*flags, "--checkpoint", tmp_path / "c", "--keep", 1], {"deadline": 400}
    first = cli("run", *resumable, "--steps", 1, **options).json()
    resumed = cli(
        "run", "-n", 2, *resumable, "--steps", 4, "--parallel", "fsdp2", "--save", tmp_path / "resumed.h5", **options
    ).json()
    unbroken = cli("run", "-n", 2, *flags, "--steps", 4, "--save", tmp_path / "unbroken.h5", **options).json()
    assert (
        resumed["start_step"] == 1
        and resumed["loss"] == pytest.approx(unbroken["loss"], rel=1e-3)
        and unbroken["loss"] < first["loss"] / 2
    )
    name = "transformer.h.0.mlp.c_fc.weight"
    assert (
        np.abs(read_weights(tmp_path / "resumed.h5")[name] - read_weights(tmp_path / "unbroken.h5")[name]).mean() < 1e-7
    )
    cli("run", *resumable, "--steps", 4, "--save", tmp_path / "loaded.h5", **options).ok()
    assert same_bits(tmp_path / "loaded.h5", tmp_path / "resumed.h5")
    cli("run", "torch-lm", "--model", tmp_path).refused("cannot load the model")
    for path in [*tmp_path.glob("*.h5"), *tmp_path.glob("c/*/*.h5")]:
        path.unlink()
