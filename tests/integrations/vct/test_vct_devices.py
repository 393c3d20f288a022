"""Coding on other devices. Without a GPU, the meta device and the ops' portable forms stand in for one."""

import pytest
import torch
from vct_cases import VARIANTS, assert_decodes, create_clip, create_codec, create_config, create_random_model

from tokenmixers import list_mixers
from tokenmixers.errors import UsageError
from tokenmixers.integrations.coding.symbols import estimate_symbol_bits
from tokenmixers.integrations.vct import Codec, DecodeError, estimate_frames
from tokenmixers.integrations.vct.frames import FrameCoder, predict_frame
from tokenmixers.ops import define

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class ZeroReader:
    """Returns symbols on the CPU, as `SymbolReader` does."""

    def read(self, predicted):
        return torch.zeros(predicted.mean.shape, dtype=torch.int32)

    def finish(self):
        pass


def test_frame_coder_reads_no_values_and_creates_no_cpu_tensors():
    # A meta tensor has no values to synchronize on, and cannot be combined with a CPU tensor.
    model = create_random_model(create_config("identity", block=2, margin=1, ends="grouped", rdoq=True)).to(
        "meta", torch.float64
    )
    encoder, decoder = (FrameCoder(model.entropy, model.transform, (8, 20), 16.0, 256) for _ in range(2))
    frame, outputs = torch.empty(1, 8, 20, 3, device="meta"), []

    def append_bits(predicted, symbols, _):
        outputs.append(estimate_symbol_bits(symbols, predicted))

    for _ in range(3):
        with torch.no_grad():
            outputs += predict_frame(encoder.cache, model.transform, frame, append_bits)
        outputs += decoder.decode_frame(ZeroReader())
    assert len(outputs) == 15 and all(output.is_meta for output in outputs)


@pytest.mark.parametrize(
    "mixer", [pytest.param(name, marks=[] if name == "goose" else pytest.mark.slow) for name in list_mixers()]
)
def test_portable_ops_decode_bitstream_from_cpu_kernels(tmp_path, monkeypatch, mixer):
    codec, frames = create_codec(create_random_model(create_config(mixer)), tmp_path / "model"), create_clip()
    data = codec.encode(frames).data
    monkeypatch.setattr(define, "get_device_backend", lambda _: "torch")  # which a GPU selects for float64
    assert_decodes(codec, data, frames)
    assert codec.encode(frames).data == data


def test_decoder_tolerates_float64_errors_and_detects_float32_errors(tmp_path):
    codec = create_codec(create_random_model(create_config("cnn")), tmp_path / "model")
    frames = create_clip(3, 32, 64)
    data = codec.encode(frames).data

    def perturb_weights(relative_error):
        for parameter in codec.model.entropy.parameters():
            parameter.data *= 1 + relative_error * torch.randn_like(parameter)

    perturb_weights(1e-13)
    assert_decodes(codec, data, frames)
    perturb_weights(1e-5)
    with pytest.raises(DecodeError, match="probabilities differ"):
        list(codec.decode(data))


def test_unavailable_device_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="'cuda:99' is not available"):
        Codec(tmp_path / "model", device="cuda:99")


@requires_cuda
@pytest.mark.parametrize(
    ("mixer", "variant"), [*((name, "default") for name in list_mixers()), *(("attention", name) for name in VARIANTS)]
)
def test_bitstreams_decode_across_cpu_and_cuda(tmp_path, mixer, variant):
    model, frames = create_random_model(create_config(mixer, **VARIANTS[variant])), create_clip(4, 40, 72)
    codecs = create_codec(model, tmp_path / "model"), Codec(tmp_path / "model", device="cuda")
    for encoder in codecs:
        data = encoder.encode(frames).data
        for decoder in codecs:
            assert_decodes(decoder, data, frames)
    estimated_bits = sum(estimate.file_bits.item() for estimate in estimate_frames(model.cuda(), frames))
    assert estimated_bits / 8 == pytest.approx(len(data), rel=0.01)
