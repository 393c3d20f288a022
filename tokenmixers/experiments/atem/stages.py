"""The three training stages. Each minimizes the bits per pixel plus a weighted squared error."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from rich.progress import Progress
from torch import Tensor, nn

from tokenmixers.experiments.atem.batches import STAGES, CropBatch, CropSampler
from tokenmixers.experiments.atem.metrics import DISTORTION_WEIGHT
from tokenmixers.experiments.progress import open_progress_bar
from tokenmixers.experiments.training import Accelerator, Recipe, TrainingResult, train
from tokenmixers.integrations.coding import Laplace
from tokenmixers.integrations.vct import VCTConfig, VideoModel
from tokenmixers.integrations.vct.embedding_and_heads import MIN_LAPLACE_SCALE
from tokenmixers.integrations.vct.quantization import choose_symbols
from tokenmixers.integrations.vct.transform import Transform

_INITIAL_SCALE = 32.0  # of stage 1's distributions, in 8-bit levels
_LOG_SCALE_GAIN = 10  # raises the effective learning rate of those scales to match the transform's
_MIN_NOISY_SCALE = 0.3  # in steps: a narrower distribution gives the transform no useful gradient


def train_stages(
    model: VideoModel,
    recipes: Mapping[str, Recipe],
    sampler: CropSampler,
    seed: int,
    accelerator: Accelerator,
    checkpoints: Mapping[str, Path],
    progress: Progress,
    label: str,
) -> dict[str, TrainingResult]:
    """Run the stages in `recipes`, in that order. `recipes` and `checkpoints` are keyed by the names in `STAGES`."""
    losses: list[Callable[..., Tensor]] = [compute_transform_loss, compute_entropy_loss, compute_joint_loss]
    results = {}
    for stage, recipe in recipes.items():
        index, checkpoint = STAGES.index(stage), checkpoints.get(stage)
        torch.manual_seed(len(STAGES) * seed + index)
        model.transform.set_trainable(stage != "entropy")
        module = FactorizedModel(model.transform, model.config) if stage == "transform" else model
        get_batch = partial(sampler.get_shard, seed, index)
        with open_progress_bar(progress, f"{label}: training ({stage})", recipe.steps) as on_step:
            results[stage] = train(module, get_batch, losses[index], recipe, accelerator, checkpoint, on_step)
    return results


class FactorizedModel(nn.Module):
    """A transform with one Laplace distribution for each channel, which replaces the entropy model in stage 1."""

    def __init__(self, transform: Transform, config: VCTConfig) -> None:
        super().__init__()
        self.transform, self.config = transform, config
        self.mean = nn.Parameter(torch.zeros(config.latent_channels))
        self.log_scale = nn.Parameter(torch.zeros(config.latent_channels))


def compute_transform_loss(model: FactorizedModel, batch: CropBatch) -> Tensor:
    """Stage 1: train only the transform, on single frames."""
    frames, step = batch.crops[:, -1], batch.step.view(-1, 1, 1, 1)
    latent = model.transform.analyze_frames(frames) / step
    scale = (_LOG_SCALE_GAIN * model.log_scale).exp() * _INITIAL_SCALE / step + MIN_LAPLACE_SCALE
    bits = Laplace(model.mean * _INITIAL_SCALE / step, scale).compute_bits(latent + _get_noise(batch, latent))
    error = (model.transform.synthesize_frames(model.transform.quantize_latent(latent) * step) - frames) / step
    error = _select_samples(error, model.config)
    return _compute_cost(bits, error, math.prod(frames.shape[1:3]), batch.step, model.config)


def compute_entropy_loss(model: VideoModel, batch: CropBatch) -> Tensor:
    """Stage 2: train only the entropy model, on the quantized symbols.

    The error is measured in the latent. For the orthonormal DCT it equals the error in the frame. With
    `rdoq`, the target symbols are the encoder's choice, and their context is the plain rounding.
    """
    config, entropy = model.config, model.entropy
    with torch.no_grad():
        latent = _compute_latent(model, batch)
        symbols = model.transform.quantize_latent(latent).float()
    target = entropy.crop_block(latent[:, -1]).float()
    prediction = entropy(symbols, batch.mask, batch.step, partial(choose_symbols, target) if config.rdoq else None)
    bits = prediction.distribution.compute_bits(prediction.symbols)
    error = entropy.refine_symbols(prediction, prediction.symbols) - target
    return _compute_cost(bits, error, config.block_pixels**2, batch.step, config)


def compute_joint_loss(model: VideoModel, batch: CropBatch) -> Tensor:
    """Stage 3: train both. The transform's rate gradient uses additive noise; all others are straight-through."""
    config, entropy, latent = model.config, model.entropy, _compute_latent(model, batch)
    symbols = model.transform.quantize_latent(latent)
    prediction, block = entropy(symbols, batch.mask, batch.step), entropy.crop_block(symbols[:, -1])
    unrounded, distribution = entropy.crop_block(latent[:, -1]), prediction.distribution
    # The entropy model is trained on rounded values, or it would not learn that static regions repeat exactly.
    smooth = type(distribution)(distribution.mean.detach(), distribution.scale.detach().clamp(min=_MIN_NOISY_SCALE))
    noisy_bits = smooth.compute_bits(unrounded + _get_noise(batch, unrounded))
    bits = distribution.compute_bits(block.detach()) + (noisy_bits - noisy_bits.detach())

    inner, step = slice(config.margin, config.margin + config.block), batch.step.view(-1, 1, 1, 1)
    refined = symbols[:, -1].unflatten(1, (config.window, -1)).clone()
    refined[:, inner, inner] = entropy.refine_symbols(prediction, block).unflatten(1, (config.block, -1))
    error = (model.transform.synthesize_frames(refined * step) - batch.crops[:, -1]) / step
    pixels = slice(inner.start * config.patch, inner.stop * config.patch)
    return _compute_cost(
        bits, _select_samples(error[:, pixels, pixels], config), config.block_pixels**2, batch.step, config
    )


def _compute_latent(model: VideoModel, batch: CropBatch) -> Tensor:
    """(B, 3, w * w, C), divided by each sample's step."""
    latent = model.transform.analyze_frames(batch.crops.flatten(0, 1))
    return latent.unflatten(0, batch.crops.shape[:2]).flatten(2, 3) / batch.step.view(-1, 1, 1, 1)


def _select_samples(frames: Tensor, config: VCTConfig) -> Tensor:
    """(B, H, W, 3) -> (B, samples), with each chroma sample of YUV 4:2:0 once.

    6:1:1 PSNR weights the error of a chroma sample by 2/3 * MSE_Y / MSE_U relative to that of a luma sample. Chroma
    has the lower MSE, so equal weights are close to that, and they are also those of the DCT's latent.
    """
    if config.color == "rgb":
        return frames.flatten(1)
    return torch.cat([frames[..., 0].flatten(1), frames[:, ::2, ::2, 1:].flatten(1)], dim=1)


def _get_noise(batch: CropBatch, latent: Tensor) -> Tensor:
    return batch.noise.view(latent.shape).to(latent) - 0.5


def _compute_cost(bits: Tensor, error: Tensor, pixels: int, step: Tensor, config: VCTConfig) -> Tensor:
    """Samples are weighted by their step, since large steps give few bits and BD-rate measures relative change."""
    cost = bits.flatten(1).sum(1) + DISTORTION_WEIGHT * error.flatten(1).square().sum(1)
    return (cost * step).mean() / (pixels * config.central_step)
