import re

import pytest
import torch

from tokenmixers import Mixer, UsageError, create_mixer, create_stack, register_mixer
from tokenmixers.integrations.rwkv.config import RWKVConfig
from tokenmixers.mixers.spec import MixerSpec, parse_mixer_specs, split_specs


@pytest.fixture
def holder_mixer(isolated_registry):
    @register_mixer("holder")
    class ValueHolder(Mixer):
        def __init__(self, dim=8, causal=True, value=None, dropout=None):
            super().__init__(dim, causal)
            self.value, self.dropout = value, dropout


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5", 5),
        ("-1e+20", -1e20),
        ("false", False),
        ("None", None),
        ("gelu", "gelu"),
        ("'5'", "5"),
        ("'true'", "true"),
        ("''", ""),
        ("'a, b:c+(d'", "a, b:c+(d"),
        (r'''"it's \"x\""''', 'it\'s "x"'),
        ("(3, 5)", (3, 5)),
        ("(3,)", (3,)),
        ("[(1, 'a b'), 2.5]", [(1, "a b"), 2.5]),
        ("{1: 'x', 'y': (2, 3)}", {1: "x", "y": (2, 3)}),
        ("__import__('sys').exit(3)", "__import__('sys').exit(3)"),
    ],
)
def test_value_reaches_constructor_and_round_trips_through_label(holder_mixer, text, expected):
    _, spec, _ = parse_mixer_specs(f"cnn, holder:value={text}, pooling")
    for spec_text in (f"holder:value={text}", spec.label):
        assert repr(create_mixer(spec_text).value) == repr(expected)
        assert split_specs(f"cnn+{spec_text}+cnn", "+") == ["cnn", spec_text, "cnn"]


def test_spec_gives_same_seeded_stack_as_keywords():
    def create_weights(mixers, **options):
        torch.manual_seed(0)
        return create_stack(mixers, 16, **options).state_dict()

    expected = create_weights(["cnn", "finch"], kernel_size=5, head_size=4)
    torch.testing.assert_close(create_weights("cnn:kernel_size=5,rwkv6:head_size=4"), expected, rtol=0, atol=0)
    torch.testing.assert_close(create_weights(["cnn:kernel_size=5", "finch"], head_size=4, kernel_size=5), expected)


def test_options_of_spec_apply_only_to_its_own_mixer(holder_mixer):
    first, second = create_stack(["holder:value=1:dropout=0.5", "holder"], 8, dropout=0.25).blocks
    assert (first.mixer.value, first.mixer.dropout, first.dropout.p) == (1, 0.5, 0.25)
    assert (second.mixer.value, second.mixer.dropout) == (None, None)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("cnn:", "'cnn:'"),
        (":kernel_size=5", "':kernel_size=5'"),
        ("cnn:5", "'cnn:5' takes NAME=VALUE, got '5'"),
        ("cnn:kernel=5", "'kernel'. Did you mean 'kernel_size'?"),
        ("cnm:kernel_size=5", "'cnm'. Did you mean 'cnn'?"),
        ("cnn:kernel_size=3:kernel_size=5", "kernel_size=3 and 5"),
        ("cnn:kernel_size=3,expansion=1", "'cnn:kernel_size=3,expansion=1' must name one mixer"),
        ("cnn:kernel_size=(3,5", "'cnn:kernel_size=(3,5' lacks a closing )"),
        ("cnn:kernel_size=(3]", "unmatched ]"),
        ("cnn:kernel_size='3", "unmatched '"),
        ("cnn:kernel_size=(3,print(1))", "kernel_size the value (3,print(1))"),
        ("cnn:kernel_size={3,5}", "kernel_size the value {3,5}"),
        ("cnn:kernel_size={[3]:5}", "kernel_size the value {[3]:5}"),
        ("cnn:kernel_size=1e999", "kernel_size the value 1e999"),
        ("cnn:causal=False", "cannot set causal"),
    ],
)
def test_bad_spec_error_names_cause(text, expected_message):
    with pytest.raises(UsageError, match=re.escape(expected_message)):
        MixerSpec.from_text(text)


def test_option_given_twice_must_have_one_value(holder_mixer):
    assert create_mixer("holder:value=(1,2):value=(1,2)", value=[1, 2]).value == (1, 2)
    for create in (create_mixer, create_stack):
        with pytest.raises(UsageError, match="'cnn:kernel_size=5', and as kernel_size=3"):
            create("cnn:kernel_size=5", kernel_size=3)
    with pytest.raises(UsageError, match="max_len is given twice"):
        create_stack("mlp:max_len=8", 8, max_len=16)


def test_create_stack_passes_norm_and_channel_mix_to_blocks():
    (block,) = create_stack("cnn", 8, norm="rms", channel_mix=None).blocks
    x = torch.randn(2, 8) + 3
    torch.testing.assert_close(block.norm1(x), torch.nn.functional.rms_norm(x, [8], eps=1e-6))
    assert block.channel_mix is None


def test_rwkv_config_takes_sizes_from_spec():
    assert RWKVConfig.from_arguments("rwkv7:head_size=8", {"dim": 16}) == RWKVConfig(7, dim=16, head_size=8)
    with pytest.raises(UsageError, match="head_size is given twice"):
        RWKVConfig.from_arguments("goose:head_size=8", {"head_size": 4})
    with pytest.raises(UsageError, match="Unknown RWKV version 'cnn:kernel_size=5'"):
        RWKVConfig.from_arguments("cnn:kernel_size=5", {})
