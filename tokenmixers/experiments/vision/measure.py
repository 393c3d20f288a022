"""Accuracy and throughput."""

from collections.abc import Iterable

import torch
from torch import nn

from tokenmixers.experiments.throughput import ThroughputMeter
from tokenmixers.experiments.training import Accelerator, Diverged
from tokenmixers.experiments.vision.batches import ImageBatch


@torch.no_grad()
def evaluate_model(
    model: nn.Module, batches: Iterable[ImageBatch], accelerator: Accelerator
) -> dict[str, float | None]:
    """Return the top-1 accuracy in percent, the mean cross-entropy and the throughput."""
    model.eval()
    meter, correct_count, loss, count = ThroughputMeter("images"), 0, 0.0, 0
    for images, labels in batches:
        with accelerator.autocast():
            logits = model(images.to(accelerator.device)).float().cpu()
        if not logits.isfinite().all():
            raise Diverged("The trained model's logits are not finite. Try a lower learning rate.")
        correct_count += int((logits.argmax(1) == labels).sum())
        loss += nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        count += len(labels)
        meter.record_step(len(labels))
    throughput = meter.compute_metrics("test", accelerator)
    return {"accuracy": 100 * correct_count / count, "test_loss": loss / count, **throughput}
