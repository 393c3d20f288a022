"""Swapping, loading and running whole models. Their weights are random, which does not affect the time."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import timm
import torch
from timm.models._hub import save_for_hf

import tokenmixers.integrations.timm.models  # noqa: F401
from interface_jobs import Job, label_sizes
from tokenmixers import swap_mixers
from tokenmixers.integrations.rwkv import create_rwkv, load_rwkv
from tokenmixers.integrations.vct import Codec, VCTConfig, VideoModel, load_model, save_model


def create_swapped_model(create_model: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    return swap_mixers(create_model(), "finch")


def create_timm_jobs(directory: Path) -> Iterator[Job]:
    vit = partial(timm.create_model, "vit_tiny_patch16_224", embed_dim=96, img_size=96, num_classes=10)
    for size, depth in label_sizes(2, 11, 110):
        create_model = partial(vit, depth=depth)
        create_job = partial(Job, "ViT by depth", size=size, input_description=f"{depth} blocks")
        yield create_job(call="create, stock", run=create_model)
        yield create_job(call="create and swap", run=partial(create_swapped_model, create_model))
        model_directory = directory / f"vit{depth}"
        save_for_hf(create_swapped_model(create_model), model_directory, safe_serialization=True)
        yield create_job(call="load", run=partial(timm.create_model, f"local-dir:{model_directory}", pretrained=True))
    for size, image_size in label_sizes(64, 272, 864):
        create_model = partial(vit, depth=3, img_size=image_size)
        create_job = partial(Job, "ViT by image", size=size, input_description=f"{image_size}²")
        yield create_job(call="create and swap", run=partial(create_swapped_model, create_model))
        image = torch.rand(1, 3, image_size, image_size)
        yield create_job(call="forward", run=partial(create_swapped_model(create_model).eval(), image))


def create_language_model_jobs(directory: Path) -> Iterator[Job]:
    for size, (dim, depth, vocabulary) in label_sizes((64, 2, 300), (192, 5, 5000), (576, 7, 13000)):
        model = create_rwkv(7, vocab_size=vocabulary, dim=dim, depth=depth)
        weights = f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.1f} M weights"
        for suffix in (".pth", ".safetensors"):
            model.save(path := directory / f"rwkv{suffix}", dtype=torch.bfloat16)
            yield Job("RWKV-7", f"load {suffix}", size, weights, partial(load_rwkv, path))
    model = create_rwkv(7, vocab_size=3000, dim=128, depth=2).eval()
    for size, length in label_sizes(30, 700, 7000):
        prompts = [[1] * length, [2] * (length // 2)]
        yield Job("RWKV-7", "prefill two prompts", size, f"{length} tokens", partial(model.generate, prompts, 1))
    for size, length in label_sizes(5, 70, 700):
        yield Job("RWKV-7", "generate", size, f"{length} tokens", partial(model.generate, [[1], [2]], length))


def decode_all_frames(codec: Codec, data: bytes) -> None:
    deque(codec.decode(data), maxlen=0)


def create_video_codec_jobs(directory: Path) -> Iterator[Job]:
    path = directory / "video.safetensors"
    for size, dim in label_sizes(64, 160, 512):
        save_model(VideoModel(VCTConfig.preset("small", "finch", dim=dim)), path)
        yield Job("video model", "load", size, f"{path.stat().st_size / 4e6:.1f} M weights", partial(load_model, path))
    save_model(VideoModel(VCTConfig.preset("small", ("cnn", "attention", "finch"))), path)
    codec = Codec(path)
    for subject, shapes in (
        ("video by frame size", ((3, 20, 30), (3, 110, 170), (3, 350, 540))),
        ("video by length", ((2, 45, 70), (6, 45, 70), (60, 45, 70))),
    ):
        for size, (length, height, width) in label_sizes(*shapes):
            frames = torch.randint(256, (length, height, width, 3), dtype=torch.uint8)
            create_job = partial(Job, subject, size=size, input_description=f"{length} frames of {width}x{height}")
            yield create_job(call="encode", run=partial(codec.encode, frames))
            yield create_job(call="decode", run=partial(decode_all_frames, codec, codec.encode(frames).data))


def create_image_codec_jobs(_: Path) -> Iterator[Job]:
    from compressai.models import Elic2022Official

    from tokenmixers.integrations import compressai

    swapped = compressai.swap_mixers(Elic2022Official(N=16, M=16, groups=[4, 12]), "finch").eval()
    swapped.update()
    hyperprior = compressai.MixerHyperprior(N=16, M=16, mixer="finch", dim=32).eval()
    for subject, model in (("swapped ELIC", swapped), ("MixerHyperprior", hyperprior)):
        for size, (height, width) in label_sizes((64, 128), (256, 448), (832, 1408)):
            create_job = partial(Job, subject, size=size, input_description=f"{width}x{height}")
            image = torch.rand(1, 3, height, width)
            yield create_job(call="compress", run=partial(model.compress, image))
            compressed = model.compress(image)
            yield create_job(
                call="decompress", run=partial(model.decompress, compressed["strings"], compressed["shape"])
            )
