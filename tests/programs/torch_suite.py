"""Runs torch's own distributed tests, from its wheel, on the ranks that mpiexec started.

Prints one JSON object with each test's outcome. docs/torch.md gives the reasons for the exclusions.
"""

import json
import os
import re
import sys
import tempfile
import traceback
import unittest
from datetime import timedelta

import mpicoll

comm = mpicoll.init(timeout=120)
folder = comm.broadcast_object(tempfile.mkdtemp() if comm.rank == 0 else None)
os.environ |= {"BACKEND": "mpicoll", "WORLD_SIZE": str(comm.size), "TEMP_DIR": folder, "INIT_METHOD": "mpi://"}
for name in ("barrier", "test_dir"):
    os.makedirs(f"{folder}/{name}", exist_ok=True)

import torch.distributed as dist  # noqa: E402
from torch.testing._internal.common_distributed import TEST_SKIPS, DistTestCases  # noqa: E402
from torch.testing._internal.common_utils import set_rng_seed  # noqa: E402

for backends in DistTestCases.backend_feature.values():
    backends.add("mpicoll")

from torch.testing._internal.distributed import distributed_test  # noqa: E402

EXCLUDED = json.loads(sys.argv[1])
# Most tests that are marked for other backends test nothing peculiar to them, so they run too.
NEEDS_A_GPU = "CUDA|cuda|Nccl|NCCL"
SKIP_REASONS = {skip.exit_code: skip.message for skip in TEST_SKIPS.values()}


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    pass


def outcome_of(name):
    """Does what the suite's own spawner does for each test."""
    method, case = getattr(Suite, name), Suite(name)
    reason = getattr(method, "__unittest_skip_why__", "")
    if re.search(NEEDS_A_GPU, reason) and "CPU" not in reason:
        return f"skipped: {reason}"
    case.rank, case.file_name = comm.rank, f"{folder}/{name}"
    if comm.rank == 0:
        distributed_test.Barrier.init()
    distributed_test.Barrier.barrier_id = 0
    dist.init_process_group("mpicoll", timeout=timedelta(seconds=5))
    set_rng_seed()
    try:
        method(case)
        return "passed"
    except unittest.SkipTest as skip:
        return f"skipped: {skip}"
    except SystemExit as exit:
        return f"skipped: {SKIP_REASONS[exit.code]}"
    except Exception:
        return f"failed on rank {comm.rank}: {traceback.format_exc()[-700:]}"
    finally:
        comm.barrier()
        if dist.is_initialized():
            dist.destroy_process_group()


outcomes = {}
for name in sys.argv[2:] or sorted(name for name in dir(Suite) if name.startswith("test_")):
    if name not in EXCLUDED:
        print(name, file=sys.stderr, flush=True) if comm.rank == 0 else None
        outcomes[name] = min(comm.all_gather_object(outcome_of(name)))
if comm.rank == 0:
    print(json.dumps(outcomes), flush=True)
