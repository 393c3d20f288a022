"""`tokenmixers atem encode` and `decode`. Both write their output atomically."""

import os
from pathlib import Path

from rich.console import Console

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.conditions import resolve_conditions
from tokenmixers.experiments.atem.metrics import Metrics, QualityMeter
from tokenmixers.experiments.atem.settings import DecodeSettings, EncodeSettings
from tokenmixers.experiments.progress import create_progress
from tokenmixers.experiments.video.finding import open_video
from tokenmixers.experiments.video.planes import get_yuv420_bit_depth
from tokenmixers.experiments.video.writing import list_lost_tags, write_video
from tokenmixers.files import write_atomically
from tokenmixers.integrations.vct import Codec


def encode_video(settings: EncodeSettings, console: Console) -> None:
    intra_period = resolve_conditions("default", intra_period=settings.intra_period).intra_period
    codec, source, output_path = Codec(settings.model, settings.device), open_video(settings.video), settings.file
    color, step = codec.model.config.color, codec.model.config.resolve_quant_step(settings.quant_step)
    if color == "yuv420":
        get_yuv420_bit_depth(source.path, source.pixel_format, "use a model trained with --color rgb")
    _validate_output(output_path, settings.overwrite, inputs=(settings.model, *source.list_files()))
    if output_path.is_dir() or not output_path.parent.is_dir():
        raise UsageError(f"Cannot write {output_path}: it is a directory, or its parent directory is missing.")
    with (
        create_progress(console) as progress,
        write_atomically(output_path, settings.overwrite) as temporary_path,
        temporary_path.open("w+b") as file,
    ):
        meter = QualityMeter(color)
        statistics = codec.encode_to(
            file,
            progress.track(source.frames(color=color), total=source.length, description="Encoding"),
            source.frame_rate,
            step,
            playback=source.get_playback(color),
            intra_period=intra_period,
            on_frame=lambda frame, decoded: meter.add_frame(frame, decoded.pixels),
        )
        size = file.seek(0, os.SEEK_END)
    bpp, estimated_bpp = (bits / statistics.pixel_count for bits in (8 * size, statistics.estimated_bits))
    rate = f"{size:,} bytes, {bpp:.4f} bpp (estimated {estimated_bpp:.4f})"
    console.print(f"Wrote {output_path}: {statistics.frame_count} frames at step {step:g}, {rate}.", soft_wrap=True)
    console.print(_format_quality(meter.compute_metrics(size)), soft_wrap=True)


def decode_video(settings: DecodeSettings, console: Console) -> None:
    codec = Codec(settings.model, settings.device)
    with settings.file.open("rb") as file, create_progress(console) as progress:
        stream = codec.open(file)
        _validate_output(settings.video, settings.overwrite, inputs=(settings.model, settings.file))
        frames = progress.track(codec.decode(stream), total=stream.frame_count, description="Decoding")
        header = stream.header
        pixels = (frame.pixels for frame in frames)
        write_video(settings.video, pixels, header.frame_rate, playback=header.playback, overwrite=settings.overwrite)
    samples = f" {header.bit_depth}-bit YUV 4:2:0" if header.playback.color == "yuv420" else ""
    video_format = f"{header.width}x{header.height}{samples} at {float(header.frame_rate):g} fps"
    console.print(f"Wrote {settings.video}: {stream.frame_count} frames of {video_format}.", soft_wrap=True)
    tags = header.playback.color_tags
    if tags and (lost_tags := list_lost_tags(settings.video, header.height, header.width, tags)):
        console.print(
            f"warning: {settings.video.suffix} does not store the source's {' and '.join(lost_tags)}. The samples are "
            "unchanged, but they will be displayed in other colors. Write .mkv to keep all color tags.",
            soft_wrap=True,
        )


def _format_quality(metrics: Metrics) -> str:
    psnr = f"RGB PSNR {metrics['psnr']:.2f} dB"
    if "psnr_yuv" in metrics:
        planes = ", ".join(f"{name.upper()} {metrics[f'psnr_{name}']:.2f}" for name in "yuv")
        psnr = f"YUV PSNR {metrics['psnr_yuv']:.2f} dB ({planes})"
    ms_ssim = "" if metrics["ms_ssim"] is None else f", MS-SSIM {metrics['ms_ssim']:.4f}"
    return f"Mean over frames: {psnr}{ms_ssim}."


def _validate_output(output_path: Path, overwrite: bool, inputs: tuple[Path, ...]) -> None:
    """Decoding over the original video would destroy it, so replacing a file requires `overwrite`."""
    if not output_path.exists() or output_path.is_dir():
        return
    if any(output_path.samefile(path) for path in inputs):
        raise UsageError(f"{output_path} is both an input and the output.")
    if not output_path.is_file():
        raise UsageError(f"{output_path} is not a regular file.")
    if output_path.stat().st_size and not overwrite:
        raise UsageError(f"{output_path} exists. Choose another name, or pass --overwrite.")
