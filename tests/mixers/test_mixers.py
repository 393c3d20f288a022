"""Each mixer's output against an independent implementation, and its errors."""

import shutil

import numpy as np
import pytest
import timm.layers
import torch
import torch.nn.functional as F
from mixer_cases import RWKV_NAMES, for_each_direction, for_each_mixer

from tokenmixers import UsageError, create_mixer, list_mixers
from tokenmixers.utils.torch_private import tree_leaves, tree_map


def to_image(x, grid):
    return x.transpose(1, 2).unflatten(2, grid)


def to_tokens(image):
    return image.flatten(2).transpose(1, 2)


def list_dependent_outputs(mixer, token, length, **layout):
    """The indices of the outputs that depend on the input at index `token`."""
    x = torch.randn(1, length, mixer.dim)
    changed = mixer(x.index_fill(1, torch.tensor(token), 3.0), **layout) != mixer(x, **layout)
    return changed.any(-1)[0].nonzero().flatten().tolist()


@for_each_mixer
def test_default_mixer_is_causal_with_dim_512(name):
    mixer = create_mixer(name)
    assert (mixer.dim, mixer.causal) == (512, True)
    assert mixer(torch.randn(2, 3, 512)).shape == (2, 3, 512)


@for_each_direction
def test_attention_matches_timm(causal):
    mixer, reference = create_mixer("attention", 48, causal, num_heads=3), timm.layers.Attention(48, 3, qkv_bias=True)
    mixer.load_state_dict(reference.state_dict())
    x = torch.randn(2, 11, 48)
    torch.testing.assert_close(mixer(x), reference(x, is_causal=causal))


def test_rotary_attention_is_translation_invariant():
    mixer, x = create_mixer("attention", 32, causal=False, rotary=True), torch.randn(1, 6, 32)
    assert not torch.allclose(mixer(x.flip(1)).flip(1), mixer(x), atol=1e-3)
    shifted = F.pad(x.unflatten(1, (2, 3)), (0, 0, 2, 0, 1, 0)).flatten(
        1, 2
    )  # To the lower right corner of a 3 x 5 grid.
    mask = shifted.any(-1)
    torch.testing.assert_close(mixer(shifted, mask=mask, grid=(3, 5))[mask], mixer(x, grid=(2, 3))[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_pooling_matches_avg_pool(dtype):
    mixer, x = create_mixer("pooling", 8, causal=False, kernel_size=5).to(dtype), torch.randn(2, 24, 8, dtype=dtype)
    pooled = F.avg_pool2d(to_image(mixer.input(x), (4, 6)), 5, 1, 2, count_include_pad=False)
    torch.testing.assert_close(mixer(x, grid=(4, 6)), mixer.output(to_tokens(pooled)))
    pooled = F.avg_pool1d(mixer.input(x).mT, 5, 1, 2, count_include_pad=False)
    torch.testing.assert_close(mixer(x), mixer.output(pooled.mT))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cnn_matches_depthwise_conv2d(dtype):
    mixer, x = create_mixer("cnn", 8, causal=False).to(dtype), torch.randn(2, 24, 8, dtype=dtype)
    image = to_image(F.gelu(mixer.expand(x)), (4, 6))
    image = F.gelu(F.conv2d(image, mixer.taps.view(16, 1, 3, 3), mixer.bias, padding=1, groups=16))
    torch.testing.assert_close(mixer(x, grid=(4, 6)), mixer.output(mixer.reduce(to_tokens(image))))


@pytest.mark.parametrize("name", ["pooling", "cnn"])
def test_receptive_field_is_the_window(name):
    bidirectional, causal = create_mixer(name, 8, causal=False), create_mixer(name, 8)
    assert list_dependent_outputs(bidirectional, 5, 15, grid=(3, 5)) == [0, 1, 5, 6, 10, 11]
    assert list_dependent_outputs(bidirectional, 6, 16, grid=(3, 5), num_prefix=1) == [0, 1, 2, 6, 7, 11, 12]
    assert list_dependent_outputs(causal, 7, 15, grid=(3, 5)) == [7, 8, 11, 12, 13]
    assert list_dependent_outputs(causal, 4, 15, grid=(3, 5)) == [4, 8, 9]
    assert list_dependent_outputs(bidirectional, 5, 15) == [4, 5, 6]
    assert list_dependent_outputs(causal, 5, 15) == [5, 6, 7]


def test_causal_mlp_matches_triangular_matrices():
    mixer, x = create_mixer("mlp", 8, max_len=6, groups=2), torch.randn(3, 6, 8)
    groups = []
    for group, hidden in enumerate(mixer.input(x).chunk(2, dim=2)):
        for layer, activation in ((mixer.first, F.gelu), (mixer.second, torch.clone)):
            matrix = torch.zeros(6, 6).index_put(tuple(torch.tril_indices(6, 6)), layer.weight[group])
            hidden = activation(matrix @ hidden)
        groups.append(hidden)
    torch.testing.assert_close(mixer(x), mixer.output(torch.cat(groups, dim=2)))


@for_each_mixer
@for_each_direction
def test_padded_grid_matches_unpadded_grid(name, causal):
    mixer, x = create_mixer(name, 32, causal).double(), torch.randn(1, 13, 32, dtype=torch.float64)
    image = F.pad(x[:, 1:].unflatten(1, (3, 4)), (0, 0, 0, 2, 0, 1), value=torch.nan)
    padded = torch.cat([x[:, :1], image.flatten(1, 2)], dim=1)
    mask = ~padded[..., 0].isnan()
    y = mixer(padded, mask=mask, grid=(4, 6), num_prefix=1)
    torch.testing.assert_close(y[mask], mixer(x, grid=(3, 4), num_prefix=1)[0])
    assert not y[~mask].any()


@for_each_mixer
@for_each_direction
def test_interior_padding_is_skipped(name, causal):
    mixer, x, mask = create_mixer(name, 32, causal).double(), torch.randn(1, 30, 32).double(), torch.rand(1, 30) < 0.6
    torch.testing.assert_close(mixer(x, mask=mask)[mask], mixer(x[mask][None])[0])


@for_each_mixer
def test_state_supports_batch_indexing(name):
    mixer, x, order = create_mixer(name, 32), torch.randn(3, 12, 32), torch.tensor([2, 2, 0, 1])
    state = tree_map(lambda leaf: leaf[order], mixer.stream(x[:, :7], grid=(3, 4))[1])
    torch.testing.assert_close(mixer.stream(x[order, 7:], state, grid=(3, 4))[0], mixer(x, grid=(3, 4))[order, 7:])


@pytest.mark.parametrize("name", [name for name in list_mixers() if name not in ("attention", "mlp")])
@torch.no_grad()
def test_state_size_is_independent_of_length(name):
    mixer = create_mixer(name, 32)
    states = (mixer.stream(torch.randn(2, length, 32))[1] for length in (5, 500))
    short, long = (sum(leaf.untyped_storage().nbytes() for leaf in tree_leaves(state)) for state in states)
    assert short == long


def test_goose_double_removal_reflects_state_instead_of_projecting_it():
    def compute_eigenvalues(**options):
        goose = create_mixer("goose", dim=8, **options).double()
        with torch.no_grad():
            goose.w0.fill_(-50)  # No decay.
            goose.a0.fill_(50)  # An in-context learning rate of 1.
            goose.value.weight.zero_()
        x = torch.randn(1, 2, 8, dtype=torch.float64)
        _, state = goose.stream(x[:, :1])
        _, state = goose.stream(x[:, 1:], state | {"wkv": torch.eye(8, dtype=torch.float64)[None, None]})
        return torch.linalg.eigvalsh(state["wkv"][0, 0])

    torch.testing.assert_close(compute_eigenvalues(), torch.tensor([0.0] + [1] * 7).double())
    torch.testing.assert_close(compute_eigenvalues(double_removal=True), torch.tensor([-1.0] + [1] * 7).double())


@pytest.mark.parametrize("name", RWKV_NAMES)
@torch.no_grad()
def test_rwkv_state_is_accepted_after_dtype_change(name):
    mixer, x = create_mixer(name, dim=16), torch.randn(2, 6, 16)
    _, state = mixer.stream(x[:, :4])
    expected = mixer(x)[:, 4:]
    y, _ = mixer.bfloat16().stream(x[:, 4:].bfloat16(), state)
    assert y.dtype == torch.bfloat16
    assert (y.float() - expected).norm() < 0.05 * expected.norm()


def test_layout_accepts_numpy_integers():
    mixer, x = create_mixer("cnn", 8), torch.randn(1, 7, 8)
    assert torch.equal(mixer(x, grid=tuple(np.array([2, 3])), num_prefix=np.int64(1)), mixer(x, None, (2, 3), 1))


def test_mixer_classes_do_not_share_recompile_limit():
    torch.compiler.reset()
    x = torch.randn(2, 5, 32)
    with torch.no_grad():
        for mixer in [create_mixer(name, 32) for name in list_mixers()[:9]]:  # The recompile limit is 8.
            torch.testing.assert_close(torch.compile(mixer, fullgraph=True, backend="eager")(x), mixer(x))


@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize(
    "name", [n if n == "finch" else pytest.param(n, marks=pytest.mark.slow) for n in list_mixers()]
)
def test_inductor_matches_eager(name):
    torch.compiler.reset()
    mixer, x = create_mixer(name, 32), torch.randn(2, 20, 32, requires_grad=True)
    results = []
    for function in (mixer, torch.compile(mixer, fullgraph=True)):
        y = function(x)
        results.append((y, *torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()])))
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(4, 8)}, r"\(B, T, C\)"),
        ({"x": torch.zeros(2, 0, 8)}, "T >= 1"),
        ({"x": torch.zeros(2, 4, 8, dtype=torch.long)}, "floating-point"),
        ({"x": torch.zeros(2, 4, 12)}, "dim=12"),
        ({"mask": torch.ones(2, 4)}, "bool"),
        ({"mask": torch.ones(1, 4, dtype=torch.bool)}, r"\(2, 4\)"),
        ({"grid": (2, 3)}, "makes 6 tokens"),
        ({"grid": (2, 2), "num_prefix": 1}, "makes 5 tokens"),
        ({"grid": (-2, -2)}, "positive"),
        ({"grid": 2}, "height, width"),
        ({"num_prefix": 5}, "num_prefix"),
    ],
)
def test_forward_rejects_invalid_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        create_mixer("attention", 8)(**{"x": torch.zeros(2, 4, 8)} | arguments)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("finch", {"dim": 0}, "dim must be"),
        ("finch", {"causal": "false"}, "True or False"),
        ("finch", {"num_heads": 5}, "does not divide"),
        ("attention", {"num_heads": 4, "head_size": 64}, "must equal dim=512"),
        ("goose", {"layer_index": 2}, "num_layers"),
        ("goose", {"value_rank": -3}, "value_rank"),
        ("attention", {"rotary": "False"}, "True or False"),
        ("pooling", {"kernel_size": 4}, "odd"),
        ("mlp", {"groups": 3}, "does not divide"),
        ("rnn", {"nonlinearity": "Relu"}, "Did you mean 'relu'"),
        ("s4d", {"state_size": 5}, "even"),
        ("s4d", {"state_size": 0}, "state_size"),
        ("mamba", {"expansion": 1.5}, "expansion"),
        ("mamba", {"dt_rank": 0}, "dt_rank"),
        ("mamba", {"conv_size": 1}, "conv_size"),
        ("mamba2", {"state_size": 0}, "state_size"),
        ("mamba2", {"num_heads": 5}, r"num_heads=5 does not divide expansion \* dim=1024"),
        ("mamba2", {"num_groups": 3}, "num_groups=3 does not divide num_heads=16"),
        ("kda", {"conv_size": 1}, "conv_size"),
        ("deltaproduct", {"num_householder": 0}, "num_householder"),
        ("deltaproduct", {"forget_gate": "no"}, "forget_gate"),
        ("deltaproduct", {"negative_eigenvalues": 1}, "negative_eigenvalues"),
        ("gla", {"decay_rank": 0}, "decay_rank"),
        ("gated_deltanet", {"num_heads": 5}, "does not divide"),
    ],
)
def test_constructor_rejects_invalid_options(name, options, message):
    with pytest.raises(UsageError, match=message):
        create_mixer(name, **options)


def test_stream_rejects_invalid_arguments():
    x, cnn = torch.zeros(2, 4, 8), create_mixer("cnn", 8)
    with pytest.raises(UsageError, match="causal=True"):
        create_mixer("finch", 8, causal=False).stream(x)
    finch = create_mixer("finch", 8)
    for state, message in [
        (x[..., 0] == 0, "mask="),
        (finch.stream(x), "only the state"),
        (create_mixer("finch", 4).stream(x[..., :4])[1], r"(width |dim=)4"),
    ]:
        with pytest.raises(UsageError, match=message):
            finch.stream(x, state)
    mlp = create_mixer("mlp", 8, max_len=6)
    with pytest.raises(UsageError, match=r"max_len=8.*attention.*finch"):
        mlp.stream(x, mlp.stream(x)[1])
    _, state = cnn.stream(x, grid=(2, 3))
    for chunk, grid, message in [
        (x, (2, 3), "past the end"),
        (x, (3, 3), "same for every chunk"),
        (x, None, "every chunk"),
        (x[:1], (2, 3), "batch size 2"),
    ]:
        with pytest.raises(UsageError, match=message):
            cnn.stream(chunk, state, grid=grid)
