"""The templates on a real Slurm, and `mpicoll check` on real links."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import harness
import hosts
import pytest
import slurm_cluster
from reference import same_bits

TWO_BY_ONE = ["--nodes", 2, "--ntasks-per-node", 1]
TRAINING = ["--hidden", 16, "--batch", 32, "--steps", 2500]


@pytest.fixture(scope="module")
def running_cluster():
    harness.need(slurm_cluster.available(), "root, network namespaces and Slurm")
    folder = tempfile.mkdtemp(dir="/tmp")  # short, since Slurm's socket paths are limited
    with slurm_cluster.Cluster(2, folder) as cluster:
        yield cluster
    shutil.rmtree(folder)


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.run("scancel", "--user", "root")
    running_cluster.wait_idle()


@pytest.fixture(scope="module")
def unbroken(running_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert (
        running_cluster.submit(folder, "zero", *TWO_BY_ONE, "--", *TRAINING, "--save", "weights.h5").end()
        == "COMPLETED"
    )
    return folder / "weights.h5"


@pytest.mark.parametrize(("mpi", "plugin"), [("MPICH", "pmi2"), ("Open MPI", "pmix")])
@pytest.mark.parametrize("template", ["grad-sync", "zero"])
def test_a_template_runs_across_nodes(cluster, tmp_path, template, mpi, plugin):
    before = cluster.sent_bytes()
    job = cluster.submit(
        tmp_path, template, "--nodes", 2, "--ntasks-per-node", 2, "--time", 10, "--", "--steps", 20, "--json", mpi=mpi
    )
    assert job.end() == "COMPLETED", job.log
    assert (
        '"ranks": 4' in job.log
        and f"--mpi={plugin}" in cluster.run("scontrol", "write", "batch_script", job.number, "-").out
    )
    assert all(now - then > 20 << 20 for now, then in zip(cluster.sent_bytes(), before))
    assert harness.cli("report", job.run_dir, "--json").json()["ranks"] == 4


def test_mpich_starts_under_pmi2_whatever_is_on_the_heap(cluster):
    python = hosts.environment_of("MPICH") / "bin/python"
    command = ["env", "MALLOC_PERTURB_=1", python, "-c", "import mpicoll; assert mpicoll.init().size == 2"]
    cluster.run("srun", "--mpi=pmi2", "--nodes=2", *command, deadline=30).ok()


def test_the_check_template(cluster, tmp_path):
    job = cluster.submit(tmp_path, "check", *TWO_BY_ONE, "--", "--max-latency", "1s")
    assert job.end() == "COMPLETED" and json.loads((job.run_dir / "check.json").read_text())["passed"], job.log


def test_awkward_text_reaches_the_program_as_typed(cluster, tmp_path):
    folder = tmp_path / "it's $HOME `id`"
    folder.mkdir()
    (program := folder / "my $(prog).py").write_text(
        "import json, os, sys\nprint(json.dumps([*sys.argv[1:], os.environ['NOTE'], os.environ['WRAPPED']]))"
    )
    words = ["a b", "$(touch bad)", "x\n#SBATCH --nodes=9\ntouch bad", "'\"\\", ""]
    flags = ["--env", f"NOTE={words[2]}", "--wrapper", "env 'WRAPPED=a $b'", "--sbatch", "--comment=it's #1; $(x)"]
    job = cluster.submit(folder, "script", program, *flags, "--", *words)
    assert job.end() == "COMPLETED" and json.loads(job.log.splitlines()[-1]) == [*words, words[2], "a $b"]
    assert (
        "Comment=it's #1; $(x)" in cluster.run("scontrol", "show", "job", job.number).out
        and not (folder / "bad").exists()
    )


@pytest.mark.parametrize("style", ["gpus-per-node", "gres", "gpus-per-task"])
def test_each_rank_picks_a_gpu_of_its_own(cluster, tmp_path, style):
    harness.need_module("cupy")
    (tmp_path / "site.toml").write_text(f'gpu_style = "{style}"\ngpus_per_node = 2\n')
    job = cluster.submit(
        tmp_path, "script", harness.TESTS / "programs/picked_gpu.py", "--nodes", 2, "--site", "site.toml"
    )
    assert job.end() == "COMPLETED" and "[('n1', '0'), ('n1', '1'), ('n2', '0'), ('n2', '1')]" in job.log, job.log
    for template in ("grad-sync", "zero", "torch-lm"):
        cluster.submit(tmp_path, template, "--nodes", 2, "--site", "site.toml", "--sbatch", "--hold")


@pytest.mark.parametrize("how", ["USR1 to all", "TERM to one", "preempted"])
def test_an_interrupted_job_resumes_to_the_same_bits(cluster, unbroken, tmp_path, how):
    job = cluster.submit(
        tmp_path, "zero", *TWO_BY_ONE, "--", *TRAINING, "--checkpoint-every", 10**6, "--save", "weights.h5"
    )
    job.wait_for_log("step 1/")
    if how == "USR1 to all":
        cluster.run("scancel", "--signal=USR1", job.number).ok()
    elif how == "TERM to one":
        os.kill(job.rank_pids()[1], signal.SIGTERM)
    else:
        cluster.run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true").ok()
    job.release()
    assert job.end() == "COMPLETED" and job.field("Restarts") == "1", job.log
    assert (
        "stopping after step" in job.log and "resumed from" in job.log and same_bits(tmp_path / "weights.h5", unbroken)
    )


def test_a_job_resumes_after_a_node_fails(cluster, unbroken, tmp_path):
    job = cluster.submit(
        tmp_path, "zero", *TWO_BY_ONE, "--", *TRAINING, "--checkpoint-every", 200, "--save", "weights.h5"
    )
    job.wait_for_log("step 250/")
    lost = job.rank_pids()[1]
    os.kill(lost, signal.SIGSTOP)  # so that it cannot save on the way down
    cluster.run("scontrol", "update", "nodename=n2", "state=down", "reason=test").ok()
    os.kill(lost, signal.SIGKILL)
    for name in cluster.names:
        cluster.shell(name, "rm -f /dev/shm/*")  # as a reboot would
    cluster.run("scontrol", "update", "nodename=n2", "state=resume")  # refused if it has already returned by itself
    job.release()
    assert job.end() == "COMPLETED" and "resumed from" in job.log and same_bits(tmp_path / "weights.h5", unbroken), (
        job.log
    )


@pytest.mark.parametrize(
    ("how", "state"), [("out of requeues", "FAILED"), ("cancelled", "CANCELLED"), ("killed", "FAILED")]
)
def test_what_must_not_requeue(cluster, tmp_path, how, state):
    job = cluster.submit(
        tmp_path, "zero", *TWO_BY_ONE, "--max-requeues", int(how != "out of requeues"), "--", "--steps", 10**6
    )
    job.wait_for_log("step 1/")
    if how == "killed":
        os.kill(job.rank_pids()[1], signal.SIGKILL)
    else:
        cluster.run("scancel", *["--signal=USR1"] * (how != "cancelled"), job.number).ok()
    assert job.end(seconds=10) == state, job.log
    cluster.wait_idle()
    assert (job.field("JobState"), job.field("Restarts")) == (state, "0")


@pytest.mark.parametrize(
    ("mpi", "wrong", "right"),
    [("MPICH", "none", "pmi2"), ("MPICH", "pmix", "pmi2"), ("Open MPI", "none", "pmix"), ("Open MPI", "pmi2", "pmix")],
)
def test_the_wrong_mpi_flag_names_the_right_one(cluster, mpi, wrong, right):
    outcome = cluster.run(
        "srun",
        f"--mpi={wrong}",
        "--nodes=2",
        hosts.environment_of(mpi) / "bin/python",
        "-c",
        "import mpicoll; mpicoll.init()",
    )
    assert outcome.status != 0 and "LaunchError" in outcome.err and f"srun --mpi={right}" in outcome.err, outcome.err


def test_check_names_a_slow_link_and_passes_equal_ones(tmp_path):
    harness.need(hosts.available(), "root, iproute2 and network namespaces")
    with hosts.Hosts(4, tmp_path) as four:

        def check(*flags):
            outcome = harness.run([*four.launcher([1] * 4), "-m", "mpicoll", "check", "--json", *flags])
            result = json.loads(outcome.out)
            assert outcome.status == (not result["passed"])
            return result

        four.limit(800)
        for _ in range(10):
            assert check("--save", "baseline.json")["reasons"] == []
        four.limit(200, ["n3"])
        assert check()["failed_hosts"] == ["n3"]
        four.limit(200)
        result = check("--baseline", Path("baseline.json"), "--min-bandwidth", "500Mb/s")
        assert result["failed_hosts"] == four.names and all(
            words in str(result["reasons"]) for words in ("the baseline had", "the target is 500 Mb/s")
        )
