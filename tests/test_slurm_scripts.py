"""Batch scripts and site profiles, as text."""

import subprocess

import pytest
from harness import cli
from hypothesis import given, settings
from hypothesis import strategies as st

from mpicoll.cli import check, probes
from mpicoll.errors import InputError
from mpicoll.slurm import profile, script

PROFILE = """account = "phys"
modules = ["cuda/12", "openmpi"]
gpus_per_node = 4
gpu_style = "gres"
sharp = true

[env]
NCCL_TOPO_FILE = "$SCRATCH/topology.xml"
"""


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("\n'\"$`\\ #")))
def test_any_word_stays_one_word(word):
    quoted = script.quote(word)
    assert (
        "\n" not in quoted
        and subprocess.run(["bash", "-c", f"printf %s {quoted}"], capture_output=True).stdout == word.encode()
    )


@pytest.mark.parametrize("site", ["cpu", "infiniband-gpu", "container"])
@pytest.mark.parametrize("job", ["grad-sync", "zero", "torch-lm", "check"])
def test_the_shipped_profiles_give_valid_scripts(site, job):
    text = cli("slurm", job, "--site", site, "--nodes", 2).ok().out
    assert subprocess.run(["bash", "-n"], input=text, text=True).returncode == 0
    assert all(words in text for words in ("--nodes=2", "--open-mode=append", "--kill-on-bad-exit", "--cpu-bind"))
    assert ("--device gpu" in text) == (site == "infiniband-gpu")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_reads_the_same_from_windows(tmp_path, encoding):
    (tmp_path / "site.toml").write_bytes(PROFILE.replace("\n", "\r\n").replace("= ", "=\xa0").encode(encoding))
    lines = cli("slurm", "zero", "--account", "chem", env={"MPICOLL_SITE": tmp_path / "site.toml"}).ok().out.split("\n")
    wanted = [
        "#SBATCH --account=chem",
        "#SBATCH --gres=gpu:4",
        "module load cuda/12",
        'export NCCL_TOPO_FILE="$SCRATCH/topology.xml"',
    ]
    assert {*wanted, "export MPICOLL_SHARP=1", "#SBATCH --ntasks-per-node=4"} <= set(lines)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('partiton = "a"', "Did you mean 'partition'"),
        ('gpus_per_node = "4"', "must be a whole number"),
        ('gpu_style = "all"', "must be one of"),
        ('[env]\naccount = "a"', r"go above \[env\]"),
        ("account = a", "line 1"),
        ("", "is empty"),
    ],
)
def test_a_mistaken_profile(tmp_path, text, words):
    (tmp_path / "site.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        profile.load(str(tmp_path / "site.toml"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--account", "a\n#SBATCH --qos=high"], "line break"),
        (["--sbatch", '--comment=a" --qos="high'], "double quote"),
        (["--sbatch", "; id"], "one sbatch option"),
        (["--time", "1 hour"], "SLURM's forms"),
        (["--env", "A B=1"], "NAME=VALUE"),
        (["--gpus-per-node", 1, "--ntasks-per-node", 2], "cannot each have one"),
        (["--", "--stepz", 5], "--stepz"),
    ],
)
def test_what_cannot_be_text_is_refused(flags, words):
    cli("slurm", "zero", *flags).refused(words)


@pytest.mark.parametrize("nodes", [*range(2, 18), 1000])
def test_links_are_tested_in_few_rounds_of_true_pairs(nodes):
    table = [probes.partners(nodes, node) for node in range(nodes)]
    for node, partners in enumerate(table):
        assert all(partner is None or table[partner][turn] == node != partner for turn, partner in enumerate(partners))
        assert len(partners) <= nodes.bit_length() + 1 and len(set(partners) - {None}) >= min(nodes - 1, 2)


def test_a_slow_node_and_changed_data_are_named():
    healthy = {"ranks": 2, "node_rate": 9e9, "link_rate": 1e9, "latency": 1e-5, "links": [{"intact": True}]}
    nodes = [
        healthy | {"host": "a"},
        healthy | {"host": "b", "node_rate": 1e9},
        healthy | {"host": "c", "links": [{"intact": False}]},
    ]
    assert [host for host, _ in check.judge(nodes, {})] == ["b", "c"]


def test_check_is_a_gate_on_one_node():
    assert cli("check", "-n", 2, "--max-latency", "1s", "--json").json()["passed"]
    outcome = cli("check", "-n", 2, "--max-latency", "1ns")
    assert outcome.status == 1 and outcome.out.startswith("FAIL") and "latency is" in outcome.out
