"""`tokenmixers atem encode` and `decode`."""

import io
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

from tokenmixers.cli import main
from tokenmixers.experiments.video.finding import open_video
from tokenmixers.integrations.vct import Codec, VCTConfig, VideoModel, save_model
from tokenmixers.integrations.vct.bitstream import write_bitstream

NTSC = Fraction(30000, 1001)


def run_atem(command):
    return main(["atem", *command.split()])


@pytest.fixture(autouse=True)
def encoded_clip(tmp_path, monkeypatch, write_video):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "other"):
        save_model(VideoModel(VCTConfig.preset("small", "cnn", dim=8, quant_step=(8, 32))), name)
    write_video(tmp_path / "in.mkv", size=(17, 33), rate=NTSC)
    assert run_atem("encode model in.mkv clip.atem --quant-step 10") == 0


@pytest.fixture
def assert_rejected(capsys):
    """Asserts a one-line error that changes no file."""

    def snapshot_files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def assert_rejected(command, message):
        before = snapshot_files()
        assert run_atem(command) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line and snapshot_files() == before

    return assert_rejected


@pytest.mark.parametrize("name", ["out.y4m", "out.MKV", "frames"])
def test_decode_writes_frames_and_frame_rate(name):
    assert run_atem(f"decode model clip.atem {name}") == 0
    codec, video = Codec("model"), open_video(Path(name))
    decoded = list(codec.decode(Path("clip.atem").read_bytes()))
    for frame, written, original in zip(decoded, video.frames(), open_video(Path("in.mkv")).frames(), strict=True):
        assert torch.equal(written, frame.pixels) and torch.equal(frame.symbols, codec.symbols(original, 10))
    assert name == "frames" or video.frame_rate == NTSC


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("decode other clip.atem out.y4m", "encoded with the model"),
        ("decode model in.mkv out.y4m", "not an ATEM bitstream"),
        ("decode clip.atem model out.y4m", "Cannot load the model clip.atem"),
        ("decode model gone.atem out.y4m", "gone.atem"),
        ("decode model clip.atem out.y5m", "Did you mean '.y4m'"),
        ("decode model clip.atem in.mkv", "--overwrite"),
        ("encode model in.mkv clip.atem", "--overwrite"),
        ("encode model in.mkv in.mkv --overwrite", "both an input and the output"),
        ("encode model in.mkv model --overwrite", "both an input and the output"),
        ("encode model gone.mkv new.atem", "gone.mkv"),
        ("encode model in.mkv gone/new.atem", "directory is missing"),
        ("encode model in.mkv new.atem --quant-step 40", "steps from 8 to 32"),
        ("encode model in.mkv new.atem --intra-period -1", "intra_period"),
        ("encode model in.mkv new.atem --device cuda:99", "'cuda:99' is not available"),
        ("decode model clip.atem out.y4m --device gpu", "'gpu' is not available"),
    ],
)
def test_invalid_arguments_give_one_line_error(assert_rejected, command, message):
    assert_rejected(command, message)


@pytest.mark.parametrize(("bit_depth", "tags"), [(8, "C420mpeg2 XYSCSS=420MPEG2"), (10, "C420p10 XYSCSS=420P10")])
def test_yuv_model_decodes_to_source_format_at_printed_quality(capsys, assert_rejected, bit_depth, tags):
    save_model(VideoModel(VCTConfig.preset("small", "cnn", dim=8, quant_step=8, color="yuv420")), "yuv")
    header, dtype = f"YUV4MPEG2 W33 H17 F30000:1001 Ip A4:3 {tags} XCOLORRANGE=FULL\n", f"<u{(bit_depth + 7) // 8}"
    plane_ends = np.cumsum([17 * 33, 9 * 17, 9 * 17])
    originals = np.random.default_rng(0).integers(2**bit_depth, size=(3, plane_ends[-1])).astype(dtype)
    Path("in.y4m").write_bytes(header.encode() + b"".join(b"FRAME\n" + frame.tobytes() for frame in originals))
    capsys.readouterr()

    assert run_atem("encode yuv in.y4m yuv.atem --intra-period 2") == 0
    output = capsys.readouterr().out
    assert run_atem("decode yuv yuv.atem out.y4m") == run_atem("decode yuv yuv.atem out.yuv") == 0

    assert Path("out.y4m").read_bytes().startswith(header.encode())
    assert Codec("yuv").open(Path("yuv.atem").read_bytes()).header.intra_period == 2
    decoded = np.fromfile("out.yuv", dtype).reshape(originals.shape)
    y, u, v = (
        np.mean([peak_signal_noise_ratio(*pair, data_range=2**bit_depth - 1) for pair in zip(*planes, strict=True)])
        for planes in zip(*(np.split(frames, plane_ends[:2], 1) for frames in (originals, decoded)), strict=True)
    )
    assert min(y, u, v) > 35 and f"{(6 * y + u + v) / 8:.2f} dB (Y {y:.2f}, U {u:.2f}, V {v:.2f})" in output
    assert_rejected("decode yuv yuv.atem out_444.yuv", f"the frames are {bit_depth}-bit YUV 4:2:0")
    assert run_atem("decode model clip.atem rgb.y4m") == 0
    assert_rejected("encode yuv rgb.y4m new.atem", "12-bit YUV 4:4:4")


def test_encode_prints_psnr_of_decoded_frames(capsys):
    assert run_atem("encode model in.mkv new.atem") == run_atem("decode model new.atem out.mkv") == 0
    pairs = zip(*(open_video(Path(name)).frames() for name in ("in.mkv", "out.mkv")), strict=True)
    psnr = np.mean([peak_signal_noise_ratio(original.numpy(), decoded.numpy()) for original, decoded in pairs])
    assert f"RGB PSNR {psnr:.2f} dB" in capsys.readouterr().out


def test_overwrite_replaces_existing_file():
    before = Path("clip.atem").stat().st_size
    assert run_atem("encode model in.mkv clip.atem --quant-step 32 --overwrite") == 0
    assert Path("clip.atem").stat().st_size < before


@pytest.mark.parametrize("output", ["in.mkv --overwrite", "frames"])
def test_corrupt_last_frame_leaves_no_output(assert_rejected, output):
    data = Path("clip.atem").read_bytes()
    stream, file = Codec("model").open(data), io.BytesIO()
    *intact, last = stream
    write_bitstream(file, stream.header, [*intact, last[:20] + bytes([last[20] ^ 1]) + last[21:]])
    for corrupt, message in ((file.getvalue(), "probabilities differ"), (data[:-9], "truncated")):
        Path("clip.atem").write_bytes(corrupt)
        assert_rejected(f"decode model clip.atem {output}", message)


def test_input_frame_is_never_overwritten(assert_rejected):
    assert run_atem("decode model clip.atem frames") == 0
    assert_rejected(f"encode model frames {min(Path('frames').iterdir())} --overwrite", "both an input and the output")
    assert_rejected("encode frames in.mkv new.atem", "is a directory")


def test_truncated_video_leaves_no_output(assert_rejected):
    assert run_atem("decode model clip.atem whole.y4m") == 0
    Path("cut.y4m").write_bytes(Path("whole.y4m").read_bytes()[:-50])
    assert_rejected("encode model cut.y4m clip.atem --overwrite", "truncated")


@pytest.mark.parametrize(
    ("command", "method"), [("encode model in.mkv out.atem", "encode_to"), ("decode model clip.atem out.y4m", "decode")]
)
def test_concurrently_created_output_is_not_replaced(command, method, monkeypatch):
    output_path, original_method = Path(command.split()[-1]), getattr(Codec, method)

    def write_concurrently(*args, **kwargs):
        output_path.write_bytes(b"another command's output")
        return original_method(*args, **kwargs)

    monkeypatch.setattr(Codec, method, write_concurrently)
    assert run_atem(command) == 2 and output_path.read_bytes() == b"another command's output"


def test_commands_import_only_the_packages_that_they_use():
    program = """
import sys
sys.modules.update(dict.fromkeys(["bjontegaard", "filelock", "jinja2", "matplotlib", "skimage"]))
import tokenmixers.experiments.atem.settings
assert not {"av", "constriction", "PIL"} & sys.modules.keys()
from tokenmixers.cli import main
sys.exit(main("atem encode model in.mkv new.atem".split()) or main("atem decode model new.atem out.y4m".split()))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
