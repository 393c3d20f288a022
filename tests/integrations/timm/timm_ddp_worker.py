"""Loads the model in the directory `sys.argv[1]`, and writes its logits and its DDP gradients there.

Like timm's scripts, it does not import tokenmixers, so it must be started with `-m tokenmixers.integrations.timm`.
"""

import sys
from datetime import timedelta
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file, save_file


def train_rank(rank, model, x, directory):
    """DDP raises in the second step if a parameter had no gradient in the first."""
    store, timeout = (directory / "store").as_uri(), timedelta(seconds=300)
    torch.distributed.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    ddp_model = torch.nn.parallel.DistributedDataParallel(model.train())
    for _ in range(2):
        ddp_model.zero_grad()
        ddp_model(x.chunk(2)[rank]).sin().mean().backward()
    gradients = {name: p.grad.contiguous() for name, p in model.named_parameters() if p.requires_grad}
    save_file(gradients, directory / f"gradients-{rank}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    model, x = timm.create_model(f"local-dir:{directory}", pretrained=True), load_file(directory / "images")["x"]
    with torch.no_grad():
        save_file({"y": model.eval()(x)}, directory / "logits")
    torch.multiprocessing.start_processes(train_rank, (model, x, directory), nprocs=2, start_method="fork")
