"""ONNX export. Tracing with dynamic sizes takes seconds for each mixer, so those sweeps are slow tests."""

import io

import pytest
import timm
import torch
from torch.export import Dim

from tokenmixers import Capabilities, Mixer, create_mixer, create_stack, list_mixers, swap_mixers
from tokenmixers.contract.mixer_under_test import RuleViolation
from tokenmixers.contract.onnx import OnnxSession, check_forward_export, check_step_export, sample_arguments
from tokenmixers.ops import wkv4, wkv6, wkv7
from tokenmixers.ops.head_elementwise import prepare_gated_attention
from tokenmixers.ops.precise_math import compute_expm1

pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

DIM = 16
MODERN_ATTENTION = "attention:num_heads=2:num_kv_heads=1:window=4:qk_norm=True:rotary=True"


def perturb_weights(model):
    """A stack's RWKV layers start with outputs of zero."""
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.2)
    return model


def create_perturbed_stack(specs, causal=True):
    return perturb_weights(create_stack(specs, dim=DIM, causal=causal, max_len=96, channel_mix=None))


def count_scans(session):
    return sum(node.op_type == "Scan" for node in session.graph)


def test_every_mixer_exports():
    stack = create_perturbed_stack(list_mixers())
    session = OnnxSession(stack, stack, (torch.randn(2, 9, DIM),), (None,))
    session.check_outputs((torch.randn(2, 9, DIM),), "on new tokens")


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
def test_every_mixer_exports_with_a_dynamic_batch_size_and_length(causal):
    stack = create_perturbed_stack(list_mixers(), causal)
    session = check_forward_export(stack, lambda x, *_: stack(x), length=9)
    assert not any(isinstance(size, int) for size in session.runtime.get_inputs()[0].shape[:2])


@pytest.mark.slow
def test_masks_and_seq_idx_are_inputs_of_the_graph():
    stack = create_perturbed_stack(["rnn"], causal=False)
    check_forward_export(stack, lambda x, mask, seq_idx: stack(x, mask, seq_idx=seq_idx), length=9)


def test_each_wkv_op_is_one_scan_that_is_exact_under_strong_decay():
    def run_ops(x):
        r, k, v, decay = x.unbind(2)
        log_w, channels = 160 * prepare_gated_attention(r, k, 20 * decay)[1], torch.linspace(-1, 1, 4)
        return (
            wkv4(30 * k[:, :, 0], v[:, :, 0], -(6 * channels).exp(), channels),
            wkv6(r, k, v, log_w, channels[None]),
            wkv7(r, k, v, log_w, -0.2 * k, 0.2 * k),
            log_w,
            1e5 * compute_expm1(1e-5 * decay),
        )

    session = OnnxSession(torch.nn.Identity(), run_ops, (torch.randn(2, 5, 4, 1, 4),), ({0: "B", 1: "T"},))
    assert count_scans(session) == 3
    for batch_size, length in [(1, 1), (3, 1000)]:
        session.check_outputs((torch.randn(batch_size, length, 4, 1, 4),), f"with T={length}")


@pytest.mark.slow
def test_a_swapped_vit_exports():
    model = timm.models.VisionTransformer(img_size=16, patch_size=4, embed_dim=DIM, depth=1, num_heads=2, num_classes=5)
    model = perturb_weights(swap_mixers(model, "rwkv4"))
    session = OnnxSession(model, model, (torch.randn(2, 3, 16, 16),), ({0: Dim.DYNAMIC},))
    for batch_size in (1, 5):
        session.check_outputs((torch.randn(batch_size, 3, 16, 16),), f"with B={batch_size}")


class Unpacked(Mixer):
    capabilities = Capabilities(packs=False)

    def mix(self, x, context, state):
        return x.cumsum(1), {}


def test_seq_idx_is_rejected_where_it_would_be_read_on_the_host():
    x, _, seq_idx = sample_arguments(2, 9, DIM)
    with pytest.raises(torch.onnx.OnnxExporterError, match="seq_idx cannot be exported"):
        torch.onnx.export(Unpacked(DIM).eval(), (x,), kwargs={"seq_idx": seq_idx}, verbose=False)


def test_a_stream_on_a_grid_rejects_a_dynamic_position():
    mixer = create_mixer("cnn", dim=DIM)
    state = mixer.stream(torch.randn(2, 5, DIM), grid=(3, 4))[1]
    axes = (None, {"history": {1: Dim.DYNAMIC}, "position": {1: Dim.DYNAMIC}})
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"grid=\(3, 4\) cannot be exported"):
        OnnxSession(mixer, lambda x, state: mixer.stream(x, state, grid=(3, 4)), (torch.randn(2, 1, DIM), state), axes)


@pytest.mark.filterwarnings("ignore")
def test_legacy_exporter_matches_pytorch_at_fixed_sizes():
    model, file = create_stack(["rwkv4", "gru", "mlp", "cnn"], dim=DIM, max_len=9).eval(), io.BytesIO()
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    example, x = torch.randn(2, 2, 9, DIM)
    torch.onnx.export(model, (example,), file, input_names=["x"], dynamo=False)
    (y,) = pytest.importorskip("onnxruntime").InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x), atol=1e-4, rtol=1e-4)


def test_the_contract_finds_a_graph_that_is_specialized_to_its_example():
    mixer = Unpacked(DIM)
    with pytest.raises(RuleViolation, match="differs from PyTorch with B=1 and T=71"):
        check_forward_export(mixer, lambda x, *_: mixer(x) if x.shape[1] < 50 else -mixer(x), length=9)


ALL_SPECS = [*list_mixers(), MODERN_ATTENTION]


@pytest.mark.slow
@pytest.mark.parametrize("spec", ALL_SPECS)
def test_a_streaming_step_exports(spec):
    check_step_export(create_perturbed_stack([spec]))


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("spec", ["attention:rotary=True", MODERN_ATTENTION, "pooling", "cnn:grid_rank=3", "finch"])
def test_video_grids_export(spec, causal):
    stack = create_perturbed_stack([spec], causal)
    check_forward_export(stack, lambda x, mask, _: stack(x, mask, grid=(2, 3, 4), num_prefix=1), length=25)
