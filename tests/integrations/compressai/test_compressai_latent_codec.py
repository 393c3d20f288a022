import pytest
import torch
from compressai_cases import count_bits, load_photograph, perturb_codec, perturb_mixers, run_round_trip

from tokenmixers import Capabilities, Mixer, UsageError, list_mixers, register_mixer
from tokenmixers.integrations.coding.symbols import EDGE_WIDTH, compute_grid_positions
from tokenmixers.integrations.compressai import DecodeError, MixerHyperprior, MixerLatentCodec


def create_codec(name="cnn", **options):
    return perturb_mixers(MixerLatentCodec(3, name, **{"side_channels": 2, "dim": 16, "window": 3} | options))


def sample_latent_and_side(height=4, width=5, batch=2):
    return 2 * torch.randn(batch, 3, height, width), torch.randn(batch, 2, height, width)


def is_decoded_exactly(codec, y, side=None):
    coded = codec.compress(y, side)
    return torch.equal(codec.decompress(coded["strings"], coded["shape"], side)["y_hat"], y.round())


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return perturb_codec(MixerHyperprior(8, 6, "cnn", dim=16, window=3))


@pytest.mark.parametrize("name", list_mixers())
def test_context_model_is_strictly_causal(name):
    codec, (y, side) = create_codec(name, window=4).double(), sample_latent_and_side(3, 4, 1)
    # Sample i has every token from i on changed. The last sample is unchanged.
    changed = torch.arange(12) >= torch.arange(13)[:, None]
    predicted = codec.predict((y.round() + 7 * changed.view(13, 1, 3, 4)).double(), side.expand(13, -1, -1, -1))
    parameters = torch.cat([predicted.mean, predicted.scale], dim=1).flatten(2)
    is_affected = (parameters[:12] - parameters[12]).abs().amax(1) > 1e-12
    assert torch.equal(is_affected, torch.ones(12, 12, dtype=torch.bool).triu(1))


@pytest.mark.parametrize("name", list_mixers())
def test_streaming_matches_parallel_pass(name):
    assert is_decoded_exactly(create_codec(name), *sample_latent_and_side())
    context, grid = create_codec(name, window=6).double().context, (3, 6)
    symbols, side = torch.randn(1, 18, 3).double(), torch.randn(1, 18, 2).double()
    with torch.no_grad():
        expected, state = compute_grid_positions(context(symbols, side, grid)).T.reshape(18, -1), None
        for index in range(18):
            actual, state = context.predict_token(symbols, side, grid, index, state)
            assert abs(compute_grid_positions(actual).T.ravel() - expected[index]).max() < EDGE_WIDTH / 100


@pytest.mark.parametrize(("size", "window"), [((1, 1), 3), ((1, 7), None), ((7, 1), 3), ((6, 6), 3), ((3, 4), None)])
def test_round_trip_without_side_information(size, window):
    codec = create_codec(["cnn", "attention"], side_channels=0, window=window, dropout=0.5).train()
    assert is_decoded_exactly(codec, sample_latent_and_side(*size)[0])


def test_outlier_symbols_decode_and_have_finite_loss():
    codec, (y, side) = create_codec(), sample_latent_and_side()
    y[0, 0, 1, 1], y[1, 2, 3, 4] = 5000, -1e6
    assert is_decoded_exactly(codec, y, side)
    loss = -codec.train()(y.requires_grad_(), side)["likelihoods"]["y"].log().sum()
    loss.backward()
    assert loss.isfinite() and y.grad[1, 2, 3, 4] < 0 and all(p.grad.isfinite().all() for p in codec.parameters())


def test_non_streaming_plugin_decodes_and_non_causal_plugin_raises(isolated_registry):
    @register_mixer("running_sum")
    class RunningSum(Mixer):
        def mix(self, x, context, state):
            return x.cumsum(1), {}

    @register_mixer("lookahead")
    class Lookahead(Mixer):
        capabilities = Capabilities(streams=True)

        def mix(self, x, context, state):
            return x.roll(-1, 1), {}

    assert is_decoded_exactly(create_codec("running_sum"), *sample_latent_and_side())
    with pytest.raises(DecodeError, match="tokenmixers check"):
        is_decoded_exactly(create_codec("lookahead"), *sample_latent_and_side())


def test_round_trip_in_channel_groups_codec():
    from compressai.latent_codecs import ChannelGroupsLatentCodec

    groups = {"y0": MixerLatentCodec(1, "cnn", 2, dim=8), "y1": MixerLatentCodec(2, "cnn", 6, dim=8)}
    assert is_decoded_exactly(
        ChannelGroupsLatentCodec(groups, {"y1": torch.nn.Conv2d(1, 4, 1)}, groups=[1, 2]), *sample_latent_and_side()
    )


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda y, side: create_codec().compress(y * torch.nan, side), "NaN"),
        (lambda y, side: create_codec().compress(y * 1e9, side), "beyond"),
        (lambda y, side: create_codec().compress(y, side * torch.nan), "NaN"),
        (lambda y, side: create_codec()(y), "side_params must have the shape"),
        (lambda y, side: create_codec()(y, side[:, :, 1:]), "side_params must have the shape"),
        (lambda y, side: create_codec(side_channels=0)(y, side), "Check side_channels"),
        (lambda y, side: create_codec()(y[:, :2], side), r"\(B, 3, H, W\)"),
        (lambda y, side: create_codec().decompress([b"12345"], y.shape[1:], side), "as compress returned"),
        (lambda y, side: create_codec("mlp", window=None), "maximum sequence length"),
        (lambda y, side: create_codec(causal=False), "sets causal"),
    ],
)
def test_invalid_input_is_rejected(call, reason):
    with pytest.raises(UsageError, match=reason):
        call(*sample_latent_and_side())


@pytest.mark.parametrize("size", [(1, 1), (17, 33), (80, 144)])
def test_hyperprior_round_trip_at_any_size_without_update(model, size):
    x = load_photograph(*size)
    _, x_hat = run_round_trip(model, model, x)
    assert x_hat.shape == x.shape and torch.equal(x_hat, model(x)["x_hat"].clamp(0, 1))


def test_batch_element_decodes_independently(model):
    coded = model.compress(torch.cat([load_photograph(), load_photograph(name="chelsea")]))
    decoded = model.decompress([strings[1:] for strings in coded["strings"]], list(coded["shape"]))
    assert torch.equal(decoded["y_hat"], coded["y_hat"][1:])


@pytest.mark.parametrize("fill", [torch.zeros, torch.rand])
def test_coded_size_matches_estimate(model, fill):
    x = fill(1, 3, 256, 256)
    estimate = -sum(likelihoods.log2().sum().item() for likelihoods in model(x)["likelihoods"].values())
    assert abs(count_bits(model.compress(x)) - estimate) < 0.02 * estimate + 8 * 26


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_round_trip_in_other_dtypes(dtype):
    model = perturb_codec(MixerHyperprior(4, 4, "cnn", dim=8)).to(dtype)
    coded = model.compress(load_photograph(32, 48).to(dtype))
    assert torch.equal(model.decompress(coded["strings"], coded["shape"])["y_hat"], coded["y_hat"])


def test_autocast_keeps_float32_likelihoods_and_exact_coding():
    codec, (y, side) = create_codec(), sample_latent_and_side()
    with torch.autocast("cpu", torch.bfloat16):
        assert codec.train()(y.bfloat16(), side)["likelihoods"]["y"].dtype == torch.float32
        coded = codec.compress(y, side)
    assert torch.equal(codec.decompress(coded["strings"], coded["shape"], side)["y_hat"], y.round())


def test_damaged_strings_raise_decode_error(model):
    coded = model.compress(load_photograph(32, 32))
    for string_index, [string] in enumerate(coded["strings"]):
        flipped = [string[:index] + bytes([string[index] ^ 1]) + string[index + 1 :] for index in range(len(string))]
        for damaged in [*flipped, string[:-4], b""]:
            with pytest.raises(DecodeError):
                model.decompress(
                    [*coded["strings"][:string_index], [damaged], *coded["strings"][string_index + 1 :]], coded["shape"]
                )
    for strings, shape in ((coded["strings"], (32, 10**6)), (coded["strings"], None), (coded["strings"][:2], (32, 32))):
        with pytest.raises(DecodeError):
            model.decompress(strings, shape)


def test_decoder_checksum_excludes_analysis_transform(model):
    other = MixerHyperprior.from_state_dict(model.state_dict())
    torch.nn.init.zeros_(other.g_a[0].bias)
    assert torch.equal(
        run_round_trip(model, other, load_photograph())[1], run_round_trip(model, model, load_photograph())[1]
    )
    torch.nn.init.zeros_(other.g_s[0].bias)
    with pytest.raises(DecodeError, match="other weights"):
        run_round_trip(model, other, load_photograph())


@pytest.mark.parametrize(
    "x", [torch.zeros(3, 8, 8), torch.zeros(1, 3, 8, 8).byte(), torch.full((1, 3, 8, 8), torch.nan)]
)
def test_invalid_images_are_rejected(model, x):
    with pytest.raises(UsageError, match=r"Images must be|NaN"):
        model.compress(x)
