"""A swapped model decodes the encoder's symbols or raises."""

import copy
import itertools
import json
import pickle

import pytest
import torch
from compressai_cases import (
    FIXTURES,
    SCALE_TABLE,
    create_cheng_attention,
    create_elic,
    load_photograph,
    models,
    perturb_codec,
)
from safetensors.torch import load_file
from torch.nn.utils import prune

from tokenmixers.integrations.compressai import DecodeError, load_model, swap_mixers, table_indexes
from tokenmixers.integrations.compressai.float64_model import round_scale_table


@pytest.fixture(scope="module", params=[create_elic, create_cheng_attention])
def model(request):
    """CompressAI codes the first in passes over a checkerboard, and the second a token index a time."""
    torch.manual_seed(0)
    model = perturb_codec(swap_mixers(request.param(), "pooling", "attention"))
    model.update(SCALE_TABLE)
    return model


@pytest.fixture(scope="module")
def coded(model):
    return model.compress(load_photograph(64, 64))


def decode_image(model, coded, **changes):
    return model.decompress(**{"strings": coded["strings"], "shape": coded["shape"]} | changes)["x_hat"]


def test_mismatched_table_index_raises_decode_error(model, coded, monkeypatch):
    conditional = models.base.GaussianConditional
    build_indexes = conditional.build_indexes

    def build_perturbed_indexes(self, scales):
        indexes = build_indexes(self, scales)
        indexes[(-1,) * indexes.dim()] ^= 1
        return indexes

    monkeypatch.setattr(conditional, "build_indexes", build_perturbed_indexes)
    with pytest.raises(DecodeError, match="probabilities differ"):
        decode_image(model, coded)


def test_strings_are_padded_against_decoder_overrun(model, coded, monkeypatch):
    conditional, symbols, lengths = models.base.GaussianConditional, [], []
    build_indexes, decompress = conditional.build_indexes, type(model).decompress
    monkeypatch.setattr(conditional, "build_indexes", lambda s, x: symbols.append(x.numel()) or build_indexes(s, x))

    def record_lengths(self, strings, shape):
        lengths.extend(len(string) for (string,) in strings)
        return decompress(self, strings, shape)

    monkeypatch.setattr(type(model), "decompress", record_lengths)
    decode_image(model, coded)
    assert min(lengths) > 2 * sum(symbols) > 0


def test_damaged_strings_and_wrong_shape_raise_decode_error(model, coded):
    strings = coded["strings"]
    for string_index, [string] in enumerate(strings):
        flips = [(0, 1), (3, 3), (7, 0x80), (len(string) - 5, 1), (len(string) - 2, 1), (len(string) - 1, 3)]
        flipped = [string[:index] + bytes([string[index] ^ bits]) + string[index + 1 :] for index, bits in flips]
        for damaged in [*flipped, string[4:]]:
            with pytest.raises(DecodeError):
                decode_image(model, coded, strings=[*strings[:string_index], [damaged], *strings[string_index + 1 :]])
    for changes in ({"shape": (1, 10**6)}, {"strings": strings[1:]}, {"strings": []}, {"strings": [[], *strings[1:]]}):
        with pytest.raises(DecodeError):
            decode_image(model, coded, **changes)


def test_checksum_covers_synthesis_and_tables_but_not_analysis(model, coded):
    for suffix, is_needed in (("g_a.0", False), ("g_s.1", True), ("gaussian_conditional", True)):
        other = copy.deepcopy(model)
        module = next(module for name, module in other.named_modules() if name.endswith(suffix))
        next(x for name, x in module.state_dict().items() if name.endswith(("bias", "scale_table"))).add_(1)
        if is_needed:
            with pytest.raises(DecodeError, match="other weights or other coding tables"):
                decode_image(other, coded)
        else:
            assert torch.equal(decode_image(other, coded), decode_image(model, coded))


def test_pickled_model_decodes_batch_with_json_shape(model, coded):
    coded_batch = model.compress(torch.cat([load_photograph(64, 64, "chelsea"), load_photograph(64, 64)]))
    assert [strings[1:] for strings in coded_batch["strings"]] == coded["strings"]
    other = pickle.loads(pickle.dumps(model))
    other(load_photograph(64, 64))  # A masked convolution alters its weights as it runs.
    assert torch.equal(
        decode_image(other, coded_batch, shape=json.loads(json.dumps(coded_batch["shape"])))[1:],
        decode_image(model, coded),
    )


def test_truncated_strings_are_not_decoded_as_unchecked(model, coded):
    first, *middle, last = (string for (string,) in coded["strings"])
    for first_length, last_length in itertools.product([*range(12), len(first)], range(len(last))):
        with pytest.raises(DecodeError, match="truncated"):
            decode_image(
                model, coded, strings=[[string] for string in (first[:first_length], *middle, last[:last_length])]
            )


def test_native_strings_decode_with_warning(model, coded):
    with torch.no_grad():
        unchecked = type(model).compress(model, load_photograph(64, 64))
    with pytest.warns(UserWarning, match="no checksum trailer"):
        torch.testing.assert_close(decode_image(model, unchecked), decode_image(model, coded))
    assert all(string[7] < 0x80 for (string,) in unchecked["strings"])  # So none can start with a header.
    with pytest.raises(DecodeError, match="only some images"):
        decode_image(model, coded, strings=[a + b for a, b in zip(coded["strings"], unchecked["strings"], strict=True)])


def test_scales_near_table_boundary_tolerate_rounding_errors(model, monkeypatch):
    """With a wide margin, many scales are near a boundary, and an error within it moves some across."""
    monkeypatch.setattr(table_indexes, "BOUNDARY_MARGIN", 0.02)
    model = copy.deepcopy(model)
    for coder in model.modules():
        if isinstance(coder, models.base.GaussianConditional):
            coder.lower_bound_scale.bound.fill_(1e-4)
    model.update([0.001 * 1.3**level for level in range(40)], force=True)
    coded = model.compress(load_photograph(64, 64))
    expected, select_indexes = decode_image(model, coded), table_indexes.DecoderTrace.select_indexes

    def decode_with_error(factor, uses_positions=True):
        def select_with_error(trace, build_indexes, scales):
            trace.boundary_positions = trace.boundary_positions if uses_positions else []
            return select_indexes(trace, build_indexes, scales * factor)

        monkeypatch.setattr(table_indexes.DecoderTrace, "select_indexes", select_with_error)
        return decode_image(model, coded)

    assert torch.equal(decode_with_error(0.981), expected) and torch.equal(decode_with_error(1.019), expected)
    with pytest.raises(DecodeError, match="probabilities differ"):
        decode_with_error(1.019, uses_positions=False)


def test_scales_clamped_to_table_entry_are_not_listed():
    conditional = models.base.GaussianConditional([0.5, 2.0], scale_bound=0.5).double()
    trace = table_indexes.EncoderTrace()
    indexes = trace.select_indexes(conditional.build_indexes, torch.tensor([0.1, 0.5, 0.6], dtype=torch.float64))
    assert indexes.tolist() == [0, 0, 1] and not trace.boundary_positions


def test_scale_table_rounding_is_stable():
    scales = models.base.get_scale_table().double()
    expected = round_scale_table(scales)
    assert all(torch.equal(round_scale_table(scales * factor), expected) for factor in (1 - 3e-6, 1 + 3e-6))
    assert expected[0] >= 0.11 and (expected / scales - 1).abs().max() < 0.003


def test_pruned_bfloat16_model_codes_without_update():
    model = perturb_codec(swap_mixers(create_elic(), "pooling")).bfloat16()
    prune.l1_unstructured(model.latent_codec.hyper.h_s[0], "weight", 0.5)
    coded = model.compress(load_photograph(64, 64).bfloat16())
    with torch.no_grad():
        assert torch.equal(decode_image(model, coded), model.g_s(coded["y_hat"]).clamp(0, 1))


def test_wrapper_model_adds_one_header():
    class Wrapper(models.CompressionModel):
        def __init__(self):
            super().__init__()
            self.codec = perturb_codec(create_elic())

        def compress(self, x):
            return self.codec.compress(x)

        def decompress(self, strings, shape):
            return self.codec.decompress(strings, shape)

    model, x = swap_mixers(Wrapper(), "pooling").eval(), load_photograph(64, 64)
    coded, expected = model.compress(x), model.codec.compress(x)
    assert list(map(len, coded["strings"][0])) == list(map(len, expected["strings"][0]))
    torch.testing.assert_close(decode_image(model, coded), decode_image(model.codec, expected))


@pytest.mark.parametrize("name", ["sealed-v1.json", "swapped-strings-v2.json"])
def test_stored_strings_decode(name):
    stored = json.loads((FIXTURES / name).read_text())
    stored["strings"] = [[bytes.fromhex(string)] for string in stored["strings"]]
    x_hat = decode_image(load_model(FIXTURES / "elic-v1.safetensors"), stored)
    expected = load_file(FIXTURES / "outputs-v1.safetensors")["elic.x_hat"].clamp(0, 1)
    torch.testing.assert_close(x_hat[..., ::8, ::8], expected, atol=1e-3, rtol=0)
