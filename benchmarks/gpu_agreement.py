"""Trains on a CUDA device and on the CPU from the same weights and batches, and checks that the results agree.

    python benchmarks/gpu_agreement.py vit --model vit_tiny_patch16_224
    python benchmarks/gpu_agreement.py video --train bikes.mp4 --test carphone_pristine.mp4

Each CUDA result, in float32 and under bfloat16 autocast, is compared with the CPU's in float32. The exit status is 1 if
a relative error exceeds its tolerance, or if an op falls back from its Triton kernel. It needs the `experiments` extra.
"""

import copy
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, Literal

import timm
import timm.data
import torch
import torch.nn.functional as F
import tyro
from skimage import data
from torch import Tensor, nn
from torchvision.transforms import v2

from tokenmixers import swap_mixers
from tokenmixers.experiments.atem.compare import compare
from tokenmixers.experiments.atem.settings import CompareSettings
from tokenmixers.experiments.recipe import Recipe
from tokenmixers.experiments.results import describe_machine
from tokenmixers.experiments.training import create_accelerator, train
from tokenmixers.ops.triton_support import FallbackWarning

Device = Literal["cpu", "cuda"]
Precision = Literal["no", "bf16"]
Batch = tuple[Tensor, Tensor]
Metrics = dict[str, Tensor]

PHOTOS = (data.astronaut, data.chelsea, data.coffee, data.rocket, data.retina)
TOLERANCES: dict[Precision, dict[str, float]] = {
    # One pass differs by rounding alone. Training amplifies that difference with each step.
    "no": {"features": 1e-4, "gradients": 1e-3, "losses": 1e-2, "bpp": 1e-2, "psnr": 1e-3},
    "bf16": {"features": 5e-2, "gradients": 1e-1, "losses": 5e-2, "bpp": 2e-2, "psnr": 1e-3},
}


def check_vit(
    model: str = "vit_tiny_patch16_224",
    weights: Path | None = None,
    mixers: tuple[str, ...] = ("finch", "goose"),
    steps: int = 8,
    batch_size: int = 5,
) -> bool:
    """Swap a pretrained ViT's attention, and train it to classify crops of five photographs.

    Args:
        model: a timm model name.
        weights: its pretrained weights as a local file. By default they are downloaded.
        mixers: the mixers to swap in.
        steps: AdamW steps.
        batch_size: random crops in each step, from the photographs in round-robin order.
    """
    torch.manual_seed(0)
    overlay = None if weights is None else {"file": str(weights), "custom_load": False}
    base = timm.create_model(model, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=len(PHOTOS))
    batches = create_photo_batches(timm.data.resolve_model_data_config(base), steps, batch_size)
    results = []
    for mixer in mixers:
        swapped = swap_mixers(copy.deepcopy(base), mixer)
        results.append(check_agreement(f"{model}, {mixer}", partial(train_vit, swapped, batches)))
    return all(results)


def create_photo_batches(config: dict[str, Any], batch_count: int, batch_size: int) -> list[Batch]:
    size, mean, std = config["input_size"][1:], config["mean"], config["std"]
    crop = v2.Compose([v2.RandomResizedCrop(size), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)])
    photos = [v2.functional.to_image(load()) for load in PHOTOS]
    all_labels = torch.arange(batch_count * batch_size) % len(photos)
    return [(torch.stack([crop(photos[label]) for label in labels]), labels) for labels in all_labels.split(batch_size)]


def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def train_vit(initial_model: nn.Module, batches: list[Batch], device: Device, precision: Precision) -> Metrics:
    """The features and gradients on the first batch, and the training losses."""
    accelerator = create_accelerator(device, precision)
    model: Any = copy.deepcopy(initial_model).to(device)
    images, labels = (x.to(device) for x in batches[0])
    with accelerator.autocast():
        features = model.forward_features(images)
        loss = F.cross_entropy(model.forward_head(features), labels)
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    trained = train(model, batches.__getitem__, compute_loss, Recipe(len(batches), 1e-4), accelerator)
    return {
        "features": features.detach(),
        "gradients": torch.cat([gradient.flatten() for gradient in gradients]),
        "losses": torch.tensor(trained.loss_curve),
    }


def check_video(
    train: Path,
    test: Path,
    mixers: tuple[str, ...] = ("finch", "goose"),
    steps: int = 100,
    batch_size: int = 16,
    test_frames: int = 4,
    test_side: int | None = None,
) -> bool:
    """Run `tokenmixers atem compare`, which trains a video model, encodes a clip and verifies its decoding.

    Args:
        train: the video to train on.
        test: the video to encode and decode.
        mixers: one study is run for each.
        steps: training steps.
        batch_size: blocks in each step.
        test_frames: how many frames of the test video are coded.
        test_side: downscale the test video until its longer side is at most this.
    """
    options = {"train": train, "test": test, "steps": steps, "batch_size": batch_size, "seeds": 1, "sweeps": False}
    options |= {"test_frames": test_frames, "test_side": test_side}
    results = [check_agreement(f"atem, {mixer}", partial(run_study, options | {"mixers": mixer})) for mixer in mixers]
    return all(results)


def run_study(options: dict[str, Any], device: Device, precision: Precision) -> Metrics:
    """The training losses, and the size and quality of the decoded clip."""
    with tempfile.TemporaryDirectory() as output_directory, redirect_stdout(StringIO()):
        results = compare(
            CompareSettings(out=Path(output_directory), device=device, precision=precision, rate="files", **options)
        )
    if results["failures"]:
        raise SystemExit(f"The study failed with device={device} and precision={precision}: {results['failures']}")
    (run,) = results["runs"]
    metrics = {"losses": run["training_loss"]["entropy"], "bpp": run["bpp"], "psnr": run["psnr"]}
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}


def check_agreement(label: str, run: Callable[[Device, Precision], Metrics]) -> bool:
    """Print each metric's relative error in the L2 norm, and return whether all are within their tolerances."""
    print(describe_machine(create_accelerator("cuda").device))  # This fails early if there is no CUDA device.
    expected, is_within_tolerance = run("cpu", "no"), True
    print(f"{label}, cpu, float32: {format_metrics(expected)}", flush=True)
    for precision, tolerances in TOLERANCES.items():
        actual = run("cuda", precision)
        print(f"{label}, cuda, {'float32' if precision == 'no' else 'bfloat16'}: {format_metrics(actual)}")
        for name, reference in expected.items():
            error = float((actual[name].cpu().double() - reference).norm() / reference.double().norm())
            is_close = error <= tolerances[name]
            print(
                f"  {name}: {error:.1e} (tolerance {tolerances[name]:.0e}){'' if is_close else ' FAILED'}", flush=True
            )
            is_within_tolerance &= is_close
    return is_within_tolerance


def format_metrics(metrics: Metrics) -> str:
    scalars = [f"{name} {float(value):.4f}" for name, value in metrics.items() if value.dim() == 0]
    return ", ".join([f"loss from {metrics['losses'][0]:.4f} to {metrics['losses'][-1]:.4f}", *scalars])


def main() -> None:
    warnings.simplefilter("error", FallbackWarning)
    torch.backends.cudnn.allow_tf32 = False  # By default, cuDNN rounds the operands of float32 convolutions to TF32.
    is_within_tolerance = tyro.extras.subcommand_cli_from_dict(
        {"vit": check_vit, "video": check_video}, description=__doc__
    )
    raise SystemExit(0 if is_within_tolerance else 1)


if __name__ == "__main__":
    main()
