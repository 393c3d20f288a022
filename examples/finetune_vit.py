"""Swap a pretrained ViT's attention for another mixer, fine-tune it to classify crops of five photos, and reload it.

It needs the `experiments` extra for the photographs, and downloads the model from huggingface.co.
"""

from pathlib import Path

import timm
import timm.data
import timm.optim
import torch
import torch.nn.functional as F
import tyro
from skimage import data
from timm.models import save_for_hf
from torchvision.transforms import v2

import tokenmixers.integrations.timm.models  # noqa: F401  This import lets timm load a swapped model.
from tokenmixers import swap_mixers
from tokenmixers.files import write_directory_atomically

PHOTOS = (data.astronaut, data.chelsea, data.coffee, data.rocket, data.retina)


def main(
    base: str = "vit_tiny_patch16_224", mixer: str = "finch", steps: int = 40, out: Path = Path("runs/finetuned-vit")
) -> None:
    if any(out.glob("*")):
        raise SystemExit(f"{out} is not empty. Choose another --out.")
    torch.manual_seed(0)
    model = swap_mixers(timm.create_model(base, pretrained=True, num_classes=len(PHOTOS)), mixer)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-4, weight_decay=0.05)

    config = timm.data.resolve_model_data_config(model)
    size, mean, std = config["input_size"][1:], config["mean"], config["std"]
    crop = v2.Compose([v2.RandomResizedCrop(size), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)])
    photos = [v2.functional.to_image(load()) for load in PHOTOS]
    labels = torch.arange(len(photos)).repeat(2)

    def sample_crops() -> torch.Tensor:
        return torch.stack([crop(photos[label]) for label in labels])

    for step in range(1, steps + 1):
        loss = F.cross_entropy(model(sample_crops()), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 5 == 0:
            print(f"step {step:2}: loss {loss.item():.3f} on new crops")

    out.parent.mkdir(parents=True, exist_ok=True)
    with write_directory_atomically(out) as temporary_directory:  # config.json and the weights must match.
        save_for_hf(model, str(temporary_directory), safe_serialization=True)
    reloaded, crops = timm.create_model(f"local-dir:{out}", pretrained=True), sample_crops()
    with torch.no_grad():
        logits = reloaded.eval()(crops)
        print(f"Reloaded from {out}. Its logits are the same: {torch.equal(logits, model.eval()(crops))}.")
    print(f"It correctly classifies {(logits.argmax(1) == labels).sum()} of {len(labels)} new crops.")


if __name__ == "__main__":
    tyro.cli(main)
