"""Trains a stack under FSDP2 on two CPU processes, and compares it with the same stack on one."""

import sys
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from test_deferred_initialization import assert_same_distribution
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tokenmixers import create_stack, list_mixers

WORLD_SIZE, DIM = 2, 32


def gather_state_dict(model):
    return {key: x.full_tensor() for key, x in model.state_dict().items()}


def train_model(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x in batches:
        optimizer.zero_grad()
        (model(x) - x.roll(1, 1)).square().mean().backward()
        optimizer.step()


def create_models(mixers, mesh):
    """A sharded stack that was built on the meta device, and an ordinary one."""
    create_model = partial(create_stack, mixers, DIM, max_len=12, channel_mix="rwkv7")
    with torch.device("meta"):
        sharded = create_model()
    policy = MixedPrecisionPolicy(param_dtype=torch.float32)  # With a policy, FSDP copies dicts among the arguments.
    for module in (sharded.blocks[0].mixer, *sharded.blocks, sharded):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    for module in sharded.to_empty(device="cpu").modules():
        getattr(module, "reset_parameters", lambda: None)()
    unsharded = create_model()
    assert_same_distribution(gather_state_dict(sharded), unsharded.state_dict(), create_model().state_dict())
    return sharded, unsharded


def run_rank(rank, rendezvous_path):
    options = {"rank": rank, "world_size": WORLD_SIZE, "timeout": timedelta(seconds=400)}
    dist.init_process_group("gloo", f"file://{rendezvous_path}", **options)
    mesh = dist.init_device_mesh("cpu", (WORLD_SIZE,))
    torch.manual_seed(rank)
    create_models(list_mixers(), mesh)

    sharded, unsharded = create_models(["goose", "attention", "goose"], mesh)
    initial = gather_state_dict(sharded)
    unsharded.load_state_dict(initial)
    batches = torch.randn(3, 2 * WORLD_SIZE, 12, DIM, generator=torch.Generator().manual_seed(0))
    train_model(unsharded, batches)
    train_model(sharded, batches.chunk(WORLD_SIZE, dim=1)[rank])
    trained = gather_state_dict(sharded)
    torch.testing.assert_close(trained, unsharded.state_dict())
    assert not torch.equal(trained["blocks.2.mixer.v1"], initial["blocks.2.mixer.v1"])
    with torch.no_grad():
        torch.testing.assert_close(sharded.stream(batches[0])[0], unsharded(batches[0]), atol=1e-4, rtol=1e-4)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Before the fork, so that the kernels are compiled and the optimiser's modules are imported once.
    train_model(create_stack("goose", DIM), torch.randn(1, 2, 12, DIM))
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), WORLD_SIZE, start_method="fork")
