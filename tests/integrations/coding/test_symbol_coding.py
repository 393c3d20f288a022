import importlib
import sys

import numpy as np
import pytest
import scipy.stats
import torch

from tokenmixers.errors import UsageError
from tokenmixers.integrations.coding import DecodeError, Gaussian, Laplace, SymbolReader, SymbolWriter
from tokenmixers.integrations.coding.symbols import EDGE_WIDTH, MEAN_STEPS_PER_SYMBOL, SCALE_STEPS_PER_OCTAVE

families = pytest.mark.parametrize("family", [Laplace, Gaussian])


def encode_symbols(symbols, predicted):
    writer = SymbolWriter()
    writer.write(symbols, predicted)
    return writer.finish(), writer.estimated_bits


def decode_in_chunks(payload, predicted, size=77):
    reader = SymbolReader(payload)
    chunks = zip(predicted.mean.split(size), predicted.scale.split(size), strict=True)
    symbols = torch.cat([reader.read(type(predicted)(*chunk)) for chunk in chunks])
    reader.finish()
    return symbols


def sample_symbols(family, count=20_000):
    mean, scale = 30 * torch.randn(count).double(), (1.5 * torch.randn(count).double()).exp()
    return (mean + scale * torch.randn(count)).round().int(), family(mean, scale)


@pytest.mark.parametrize(("family", "reference"), [(Laplace, scipy.stats.laplace), (Gaussian, scipy.stats.norm)])
def test_bits_match_scipy_bin_probability(family, reference):
    symbols, predicted = sample_symbols(family, 500)
    density = reference(predicted.mean.numpy(), predicted.scale.numpy())
    mass = density.cdf(symbols.numpy() + 0.5) - density.cdf(symbols.numpy() - 0.5)
    np.testing.assert_allclose(predicted.compute_bits(symbols), -np.log2(mass), atol=1e-8)


@families
def test_outlier_with_small_scale_has_finite_bits_and_gradient(family):
    mean, scale = torch.zeros(2, requires_grad=True), torch.tensor([0.03, 3000.0], requires_grad=True)
    bits = family(mean, scale).compute_bits(torch.tensor([5000.0, 0.0]))
    bits.sum().backward()
    assert all(values.isfinite().all() for values in (bits, mean.grad, scale.grad))
    assert mean.grad[0] < 0


@families
@pytest.mark.parametrize("case", ["fitting", "far", "certain", "wide"])
def test_round_trip_size_matches_estimate(family, case):
    symbols, predicted = sample_symbols(family)
    if case == "far":
        symbols[::7], symbols[1::7], symbols[2::7] = 5000, -(2**30), 100
        predicted = family(predicted.mean, torch.full_like(predicted.scale, 0.03))
    elif case == "certain":
        symbols = torch.zeros(200_000, dtype=torch.int32)
        predicted = family(symbols.double(), symbols.double() + 0.03)
    elif case == "wide":
        symbols, predicted = (400 * torch.randn(len(symbols))).int(), family(predicted.mean, 0 * predicted.scale + 400)
    payload, estimate = encode_symbols(symbols, predicted)
    assert torch.equal(decode_in_chunks(payload, predicted, 7777), symbols)
    fixed_bytes_and_padding = 5 + 8 + 8
    assert 0.99 * estimate <= 8 * len(payload) <= 1.01 * estimate + 8 * fixed_bytes_and_padding


@families
def test_cell_edge_predictions_tolerate_rounding_errors(family):
    cell, symbols = torch.randint(-40, 40, (2, 1000)).double() + 0.5, torch.randint(-2, 3, (1000,)).int()

    def sample_prediction():
        positions = cell + 0.49 * EDGE_WIDTH * (2 * torch.rand_like(cell) - 1)
        return family(positions[0] / MEAN_STEPS_PER_SYMBOL, (positions[1] / SCALE_STEPS_PER_OCTAVE).exp2())

    assert torch.equal(decode_in_chunks(encode_symbols(symbols, sample_prediction())[0], sample_prediction()), symbols)


def test_mismatched_predictions_raise_decode_error():
    symbols, predicted = sample_symbols(Laplace, 300)
    with pytest.raises(DecodeError, match="probabilities differ"):
        decode_in_chunks(encode_symbols(symbols, predicted)[0], Laplace(predicted.mean + 1, predicted.scale))


@families
def test_damaged_payload_raises_or_decodes_correctly(family):
    symbols, predicted = sample_symbols(family, 60)
    symbols[3] = 9999
    payload, error_count = encode_symbols(symbols, predicted)[0], 0
    flips = [payload[:index] + bytes([payload[index] ^ 0x81]) + payload[index + 1 :] for index in range(len(payload))]
    for damaged in flips + [payload[:index] for index in range(len(payload))]:
        try:
            assert torch.equal(decode_in_chunks(damaged, predicted), symbols)
        except DecodeError:
            error_count += 1
    assert error_count > 1.8 * len(payload)


@pytest.mark.parametrize(("mean", "scale"), [(torch.nan, 1), (0, torch.nan), (0, 0), (0, -1), (torch.inf, 1)])
def test_non_finite_predictions_are_rejected(mean, scale):
    with pytest.raises(UsageError, match="NaN"):
        encode_symbols(torch.zeros(1), Laplace(*torch.tensor([[mean], [scale]]).double()))


def test_float32_predictions_and_nan_symbols_are_rejected():
    with pytest.raises(UsageError, match="float64"):
        encode_symbols(torch.zeros(1), Laplace(torch.zeros(1), torch.ones(1)))
    with pytest.raises(UsageError, match="must be a number"):
        encode_symbols(torch.tensor([torch.nan]), Laplace(torch.zeros(1).double(), torch.ones(1).double()))


def test_import_without_constriction_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "constriction", None)
    monkeypatch.delitem(sys.modules, "tokenmixers.integrations.coding")
    with pytest.raises(ImportError, match=r'needs constriction.*pip install "tokenmixers\[experiments\]"'):
        importlib.import_module("tokenmixers.integrations.coding")
