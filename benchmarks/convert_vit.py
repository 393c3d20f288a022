"""Convert a pretrained ViT on unlabelled Fashion-MNIST, and probe its features (docs/results/conversion.md).

    python benchmarks/convert_vit.py --out benchmarks/results/conversion/vit_tiny.json

The conversions and the probes' weights see only the first 50,000 training images. The last 10,000 choose each probe's
penalty, and stand in for the test images under --split validation.
"""

import copy
import gzip
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
import timm
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.data import Dataset

from tokenmixers import swap_mixers
from tokenmixers.experiments.results import describe_machine
from tokenmixers.integrations.timm import convert_mixers
from tokenmixers.integrations.timm.convert.losses import extract_features

TRAINING_IMAGES = 50_000
PENALTIES = (1.0, 0.3, 0.1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4)


@dataclass(frozen=True, kw_only=True)
class ConversionSettings:
    out: Path
    """The JSON file to write."""
    data: Path = Path("/usr/share/datasets/fashion-mnist")
    """The directory of the four .gz files."""
    model: str = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    image_size: int = 112
    mixers: str = "finch,pooling"
    """Comma-separated. The first is also probed without conversion. If empty, only the original is probed."""
    site_steps: int = 150
    model_steps: int = 400
    split: Literal["test", "validation", "none"] = "test"
    """The split on which the probes are scored. With none, only the losses are recorded."""
    probe_images: int = 8_000
    validation_images: int = 2_000


class PreprocessedImages(Dataset[Tensor]):
    """Greyscale uint8 images (N, 1, 28, 28), resized and normalised as they are read."""

    def __init__(self, pixels: Tensor, size: int, config: dict[str, Any]) -> None:
        self.pixels, self.size = pixels, size
        self.mean, self.std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> Tensor:
        return self.preprocess_pixels(self.pixels[index, None])[0]

    def preprocess_pixels(self, pixels: Tensor) -> Tensor:
        return (F.interpolate(pixels / 255, self.size, mode="bilinear") - self.mean) / self.std


def read_split(directory: Path, name: str) -> tuple[Tensor, Tensor]:
    def read_idx(suffix: str, header_size: int) -> Tensor:
        data = gzip.decompress((directory / f"{name}-{suffix}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header_size).copy())

    return read_idx("images-idx3", 16).view(-1, 1, 28, 28), read_idx("labels-idx1", 8).long()


def compute_accuracy(probe: Callable[[Tensor], Tensor], inputs: Tensor, labels: Tensor) -> float:
    return 100 * (probe(inputs).argmax(1) == labels).double().mean().item()


def fit_probe(inputs: list[Tensor], labels: list[Tensor]) -> tuple[Callable[[Tensor], Tensor], float]:
    """Logistic regression on the first split's standardised inputs, and the penalty that does best on the second."""
    mean, std = inputs[0].mean(0), inputs[0].std(0) + 1e-6
    standardized = (inputs[0] - mean) / std
    layer = nn.utils.skip_init(nn.Linear, len(mean), 10)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)

    def fit_with_penalty(penalty: float) -> Callable[[Tensor], Tensor]:
        """Warm-starts from the previous fit."""
        optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=150, history_size=20, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(layer(standardized), labels[0]) + penalty / 2 * layer.weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        fitted = copy.deepcopy(layer).requires_grad_(False)
        return lambda x: fitted((x - mean) / std)

    candidates = [(fit_with_penalty(penalty), penalty) for penalty in PENALTIES]
    return max(candidates, key=lambda candidate: compute_accuracy(candidate[0], inputs[1], labels[1]))


def run_conversion(
    original: nn.Module, mixer: str, images: PreprocessedImages, settings: ConversionSettings
) -> tuple[nn.Module, dict[str, Any]]:
    losses: dict[str, list[float]] = {}
    torch.manual_seed(0)
    wall, cpu = time.perf_counter(), time.process_time()
    model = convert_mixers(
        original,
        mixer,
        images,
        site_steps=settings.site_steps,
        model_steps=settings.model_steps,
        bfloat16=True,
        on_step=lambda stage, step, loss: losses.setdefault(stage, []).append(loss),
    )
    times = {"wall_seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    fifths = {
        stage: [fmean(part) for part in np.array_split(curve, min(5, len(curve)))] for stage, curve in losses.items()
    }
    return model, {**times, "loss_by_fifth": fifths}


def main(settings: ConversionSettings) -> None:
    pixels, classes = read_split(settings.data, "train")
    held_out = slice(TRAINING_IMAGES, TRAINING_IMAGES + settings.validation_images)
    splits = [(pixels[part], classes[part]) for part in (slice(settings.probe_images), held_out)]
    if settings.split == "test":
        splits.append(read_split(settings.data, "t10k"))
    labels = [split_labels for _, split_labels in splits]
    original = timm.create_model(settings.model, pretrained=True, img_size=settings.image_size).eval()
    images = PreprocessedImages(pixels[:TRAINING_IMAGES], settings.image_size, original.pretrained_cfg)
    rows: list[dict[str, Any]] = []
    reference: dict[str, Any] = {}

    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16)
    def compute_probe_inputs(model: nn.Module | None, split: Tensor) -> Tensor:
        if model is None:
            return split.flatten(1) / 255
        return torch.cat([extract_features(model, images.preprocess_pixels(batch)) for batch in split.split(32)])

    def record_row(name: str, model: nn.Module | None, **row: Any) -> None:
        if settings.split != "none":
            inputs = [compute_probe_inputs(model, split) for split, _ in splits]
            probe, penalty = fit_probe(inputs, labels)
            row |= {"accuracy": compute_accuracy(probe, inputs[-1], labels[-1]), "penalty": penalty}
            if model is original:
                reference.update(probe=probe, features=inputs[-1])
            elif model is not None:
                error = (inputs[-1] - reference["features"]).square().mean() / reference["features"].var(0).mean()
                row["feature_error"] = error.item()
                row["accuracy_of_original_probe"] = compute_accuracy(reference["probe"], inputs[-1], labels[-1])
        rows.append({"name": name, **row})
        print(rows[-1], flush=True)
        recorded = {key: value for key, value in asdict(settings).items() if key not in ("out", "data")}
        results = {"settings": recorded, "machine": describe_machine(torch.device("cpu")), "rows": rows}
        settings.out.write_text(json.dumps(results, indent=1) + "\n")

    settings.out.parent.mkdir(parents=True, exist_ok=True)
    mixers = [name for name in settings.mixers.split(",") if name]
    if settings.split != "none":
        record_row("original", original)
    for mixer in mixers:
        model, training = run_conversion(original, mixer, images, settings)
        record_row(f"{mixer}, converted", model, **training)
    if settings.split != "none" and mixers:
        torch.manual_seed(0)
        record_row(f"{mixers[0]}, swapped only", swap_mixers(copy.deepcopy(original), mixers[0]))
        record_row("raw pixels", None)


if __name__ == "__main__":
    main(tyro.cli(ConversionSettings))
