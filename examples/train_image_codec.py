"""Train small CompressAI codecs with mixers on scikit-image's photographs, then compress a held-out one."""

import time

import skimage.data
import torch
import tyro
from compressai.losses import RateDistortionLoss
from compressai.models import CompressionModel, Elic2022Official, JointAutoregressiveHierarchicalPriors
from compressai.optimizers import net_aux_optimizer
from torchvision.transforms.functional import center_crop, to_tensor
from torchvision.transforms.v2 import RandomCrop

from tokenmixers.integrations import compressai


def build_model(name: str, channels: int, window: int | None) -> CompressionModel:
    family, _, mixer = name.partition("-")
    if family == "mbt2018":
        return JointAutoregressiveHierarchicalPriors(channels, channels)
    if family == "elic":
        model = Elic2022Official(channels, channels, groups=[channels])
        return compressai.swap_mixers(model, mixer, window=window) if mixer else model
    return compressai.MixerHyperprior(channels, channels, name, dim=channels, window=window)


def train_model(model: CompressionModel, steps: int) -> list[float]:
    images = [to_tensor(getattr(skimage.data, name)()) for name in ("astronaut", "chelsea", "coffee", "rocket")]
    adam = {"type": "Adam", "lr": 1e-3}
    optimizers, criterion = net_aux_optimizer(model, {"net": adam, "aux": adam}), RateDistortionLoss(lmbda=0.01)
    losses = []
    for _ in range(steps):
        x = torch.stack([RandomCrop(128)(image) for image in images])
        model.zero_grad()
        loss = criterion(model(x), x)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers["net"].step()
        model.aux_loss().backward()
        optimizers["aux"].step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def evaluate_model(model: CompressionModel) -> str:
    x = center_crop(to_tensor(skimage.data.retina()), [512, 768])[None].contiguous()
    model.eval().update(force=True)
    estimate = RateDistortionLoss()(model(x), x)["bpp_loss"]
    corner = model.compress(x[:, :, :64, :64])  # The first call loads the kernels.
    model.decompress(corner["strings"], corner["shape"])
    start_time = time.process_time()
    coded = model.compress(x)
    encoded_time = time.process_time()
    x_hat = model.decompress(coded["strings"], coded["shape"])["x_hat"]
    seconds = f"encode {encoded_time - start_time:.2f} s, decode {time.process_time() - encoded_time:.2f} s"
    bpp = 8 * sum(len(strings[0]) for strings in coded["strings"]) / (512 * 768)
    return f"{bpp:.4f} bpp (estimate {estimate:.4f}), {-10 * (x - x_hat).square().mean().log10():.2f} dB, {seconds}"


def main(models: str = "finch,elic-finch", channels: int = 32, steps: int = 300, window: int | None = 8) -> None:
    """Print each model's loss, rate, PSNR and CPU time on a 768 x 512 photograph.

    Args:
        models: Comma-separated names: MIXER for a MixerHyperprior, elic-MIXER for a swapped ELIC, elic, or mbt2018.
        channels: The width of the transforms, the latent and the mixers.
        steps: The number of training steps, each on four crops of 128 x 128 pixels.
        window: The size in tokens of the windows that are mixed. 8 matches a training crop.
    """
    for name in models.split(","):
        torch.manual_seed(0)
        model = build_model(name, channels, window)
        if losses := train_model(model, steps):
            first, last = (torch.tensor(segment).mean() for segment in (losses[:10], losses[-10:]))
            print(f"{name}: loss {first:.1f} -> {last:.1f}")
        print(f"{name}: {evaluate_model(model)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
