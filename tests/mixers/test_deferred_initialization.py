"""`to_empty` and `reset_parameters`, as FSDP uses them, give the distribution that the constructor gives."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from tokenmixers import create_mixer, create_stack, list_mixers, swap_mixers
from tokenmixers.integrations.rwkv import RWKVConfig, RWKVLanguageModel
from tokenmixers.integrations.thinking import ThinkingStates
from tokenmixers.integrations.vct import VCTConfig, VideoModel


def create_video_model(**options):
    if options.get("transform") == "learned":
        pytest.importorskip("compressai")
    return VideoModel(VCTConfig(("finch",), ("attention",), ("goose",), dim=64, **options))


def create_hyperprior():
    pytest.importorskip("compressai")
    from tokenmixers.integrations.compressai import MixerHyperprior

    return MixerHyperprior(24, 8, dim=64, depth=1)


def create_compressai_adapters():
    pytest.importorskip("compressai")
    from tokenmixers.integrations.compressai.adapters import MixerAttention, MixerCheckerboard
    from tokenmixers.integrations.compressai.stack_config import StackConfig

    config = StackConfig.from_arguments("finch", None, None, {})
    return torch.nn.ModuleList([MixerAttention(64, config), MixerCheckerboard(8, 16, "even", 64, config)])


def create_timm_adapters():
    timm = pytest.importorskip("timm")
    with torch.device("cpu"):  # The swap runs the model once.
        model = timm.models.VisionTransformer(img_size=32, embed_dim=64, depth=2, num_heads=2)
        swap_mixers(model, ["finch", "mamba"])
    return torch.nn.ModuleList(block.attn for block in model.blocks).to(torch.get_default_device())


FACTORIES = {
    **{name: partial(create_mixer, name, 64, causal=False) for name in list_mixers() if name != "mlp"},
    "stack": partial(create_stack, list_mixers(), 64, max_len=32),
    **{f"model {n}": partial(RWKVLanguageModel, RWKVConfig(n, vocab_size=100, dim=64, depth=2)) for n in (4, 5, 6, 7)},
    "thinking": lambda: ThinkingStates(create_stack("goose", 64, 2), vocabulary=8, eos=0),
    "video": create_video_model,
    "video, plain ends": partial(create_video_model, ends="plain", conditioning="cross-attention"),
    "video, no context": partial(create_video_model, context_frames=0),
    "video, learned transform": partial(create_video_model, transform="learned", patch=4, channels=8),
    "hyperprior": create_hyperprior,
    "compressai adapters": create_compressai_adapters,
    "timm adapters": create_timm_adapters,
}


def assert_same_distribution(actual, first, second):
    """`first` and `second` are the state dicts of two constructions. Where they agree, a parameter is not random."""
    assert actual.keys() == first.keys()
    for key, x in actual.items():
        if torch.equal(first[key], second[key]):
            assert torch.equal(x, first[key]), key
            continue
        assert x.isfinite().all(), key
        if x.numel() >= 64:
            std, tolerance = first[key].std(), 6 / x.numel() ** 0.5
            assert abs(x.mean() - first[key].mean()) < tolerance * std and abs(x.std() / std - 1) < tolerance, key
        if x.dim() == 2 and min(x.shape) > 8:
            singular_values = [torch.linalg.svdvals(matrix) for matrix in (x, first[key], second[key])]
            if torch.allclose(*singular_values[1:], rtol=1e-4):  # It is orthogonal.
                torch.testing.assert_close(*singular_values[:2], msg=key)


@pytest.mark.parametrize("name", FACTORIES)
def test_reset_parameters_is_independent_of_module_order(name):
    expected = [FACTORIES[name]().state_dict() for _ in range(2)]
    with torch.device("meta"):
        model = FACTORIES[name]()
    modules = list(model.to_empty(device="cpu").modules())
    for order in (range(len(modules)), reversed(range(len(modules))), torch.randperm(len(modules))):
        for index in order:
            for tensor in (*modules[index].parameters(recurse=False), *modules[index].buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data.fill_(torch.nan)  # FSDP allocates each module in its turn.
            getattr(modules[index], "reset_parameters", lambda: None)()
        assert_same_distribution(model.state_dict(), *expected)


def test_video_model_from_meta_device_restores_dct_basis():
    expected_model, frames = create_video_model(), torch.rand(2, 3, 16, 16)
    with torch.device("meta"):
        model = create_video_model()
    model.to_empty(device="cpu").load_state_dict(expected_model.state_dict())
    torch.testing.assert_close(model(frames), expected_model(frames), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_stack_initializes_and_trains_under_fsdp2(tmp_path):
    command = [sys.executable, Path(__file__).with_name("fsdp_worker.py"), tmp_path / "rendezvous"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
