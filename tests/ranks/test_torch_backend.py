"""torch, DeepSpeed and Megatron on the mpicoll process group, against one process."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mpicoll

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.fixture(scope="module", autouse=True)
def _process_group():
    dist.init_process_group("mpicoll", timeout=timedelta(seconds=200))
    yield
    dist.destroy_process_group()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 4))


def loss_of(model, step, part=0, parts=1):
    return model(torch.randn(12, 8, generator=torch.Generator().manual_seed(step)).chunk(parts)[part]).square().mean()


def fit(model, part=0, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model, step, part, parts).backward()
        optimizer.step()
    return model


def assert_matches(model, expected):
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(
            ours.full_tensor() if isinstance(ours, DTensor) else ours, theirs, atol=1e-6, rtol=1e-5
        )


def tensor_parallel(mesh):
    return parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_the_launchers_variables_are_set(comm):
    assert [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [
        str(n) for n in (comm.rank, comm.local_rank, comm.size)
    ]
    assert "MASTER_ADDR" not in os.environ and dist.get_backend() == "mpicoll"


def test_ddp(comm):
    assert_matches(
        fit(nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=1e-4), comm.rank, comm.size), fit(network())
    )


def test_fsdp1(comm):
    model = fit(FullyShardedDataParallel(network(), device_id=torch.device("cpu")), comm.rank, comm.size)
    torch.testing.assert_close(model.state_dict(), fit(network()).state_dict(), atol=1e-6, rtol=1e-5)


def test_the_result_of_a_functional_collective_is_taken(comm):
    total = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(total)
    assert total.tolist() == [comm.size**2] * 2


def test_fsdp2_and_distributed_checkpoints(comm, tmp_path):
    mesh, folder = init_device_mesh("cpu", (comm.size,)), comm.broadcast_object(tmp_path)
    model = fit(fully_shard(network(), mesh=mesh), comm.rank, comm.size)
    assert_matches(model, fit(network()))
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    other = tensor_parallel(mesh)
    dcp.load(other.state_dict(), checkpoint_id=folder)
    assert_matches(other, fit(network()))


def test_tensor_parallelism(comm):
    assert_matches(fit(tensor_parallel(init_device_mesh("cpu", (comm.size,)))), fit(network()))


@pytest.mark.mpi(min_size=4)
def test_a_mesh_of_two_by_two(comm):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    assert_matches(
        fit(fully_shard(tensor_parallel(mesh["tensor"]), mesh=mesh["data"]), comm.rank // 2, 2), fit(network())
    )


def test_large_lists_and_types_that_numpy_lacks(comm):
    inputs = [torch.full((300, 300), float(rank + comm.rank)).T for rank in range(comm.size)]
    outputs, output = [torch.empty(300, 300).T for _ in inputs], torch.empty(300, 300)
    dist.all_gather(outputs, inputs[0], async_op=True).wait()
    dist.reduce_scatter(output, inputs)
    assert [tensor.unique().item() for tensor in outputs] == list(range(comm.size))
    assert output.unique().item() == sum(range(comm.size)) + comm.rank * comm.size
    small = torch.full((3,), comm.rank + 1.0).to(torch.float8_e4m3fn)
    dist.broadcast(small, 1)
    assert small.float().tolist() == [2] * 3


def test_sparse_all_reduce(comm):
    tensor = torch.eye(comm.size + 1)[comm.rank].add(torch.eye(comm.size + 1)[-1]).to_sparse()
    dist.all_reduce(tensor)
    assert tensor.to_dense().tolist() == [1] * comm.size + [comm.size]


def test_a_gloo_group_beside_it(comm):
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=dist.new_group(backend="gloo"))
    assert tensor.item() == comm.size


def test_forked_loaders_are_safe(comm):
    for batch in torch.utils.data.DataLoader(torch.arange(4), num_workers=2, multiprocessing_context="fork"):
        own = batch.item()
        dist.all_reduce(batch)
        assert batch.item() == own * comm.size


def test_a_mismatch_reaches_the_caller(comm):
    tensor = torch.ones(3 + (comm.rank == 1))
    for call in (lambda: dist.all_reduce(tensor), lambda: dist.all_reduce(tensor, async_op=True).wait()):
        with pytest.raises(mpicoll.MismatchError, match=r"rank 1: all_reduce\(float32 \(4,\).*test_torch_backend.py"):
            call()
    with pytest.raises(RuntimeError, match="rank 1: all_reduce"):
        dist.all_reduce(tensor, async_op=True).get_future().wait()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed(comm, stage):
    import deepspeed

    model, expected = network(), network()
    zero = {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100} | (
        {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    )
    config = {"train_batch_size": 12, "zero_optimization": zero, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 0.01), config=config)
    optimizer = torch.optim.AdamW(expected.parameters(), 0.01)
    for step in range(4):
        engine.backward(loss_of(engine, step, comm.rank, comm.size))
        engine.step()
        optimizer.zero_grad()
        loss_of(expected, step).backward()
        optimizer.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert_matches(model, expected)
    assert any("deepspeed/comm" in site for site in comm.stats()["sites"])


def test_megatron(comm):
    from megatron.core import parallel_state
    from megatron.core.model_parallel_config import ModelParallelConfig
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    parallel_state.initialize_model_parallel(comm.size)
    shared = {
        "config": ModelParallelConfig(comm.size, use_cpu_initialization=True),
        "bias": False,
        "keep_master_weight_for_test": True,
    }
    torch.manual_seed(0)
    column = ColumnParallelLinear(8, 24, init_method=nn.init.normal_, **shared)
    row = RowParallelLinear(24, 4, init_method=nn.init.normal_, input_is_parallel=True, skip_bias_add=False, **shared)
    x = torch.randn(5, 2, 8, requires_grad=True)
    first, second, plain_x = (
        copy.deepcopy(t.detach()).requires_grad_() for t in (column.master_weight, row.master_weight, x)
    )
    found, expected = row(column(x)[0].tanh())[0], (plain_x @ first.T).tanh() @ second.T
    for output in (found, expected):
        output.square().sum().backward()
    torch.testing.assert_close(
        (found, x.grad, column.weight.grad, row.weight.grad),
        (expected, plain_x.grad, first.grad.chunk(comm.size)[comm.rank], second.grad.chunk(comm.size, 1)[comm.rank]),
        atol=1e-3,
        rtol=1e-4,
    )
