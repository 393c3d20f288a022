from pathlib import Path

import pytest

from tokenmixers import register_mixer
from tokenmixers.cli import main
from tokenmixers.errors import UsageError
from tokenmixers.experiments.tasks.coinflip.settings import CoinflipSettings
from tokenmixers.experiments.tasks.experiment import create_task_mixer_factory
from tokenmixers.experiments.tasks.groups import compare
from tokenmixers.experiments.tasks.groups.settings import GroupsSettings
from tokenmixers.experiments.tasks.recall.settings import RecallSettings
from tokenmixers.mixers import MixerStack
from tokenmixers.mixers.attention import Attention


def create_block(text, **block_options):
    return MixerStack(create_task_mixer_factory(text, head_size=8), 32, 1, True, 10, **block_options).blocks[0]


@pytest.fixture
def plugin(isolated_registry):
    @register_mixer("plugin")
    class Plugin(Attention):
        def __init__(self, dim=512, causal=True, num_heads=1, dropout=0.0, mlp_ratio=2):
            super().__init__(dim, causal, num_heads)
            self.arguments = (dropout, mlp_ratio)


@pytest.mark.parametrize("text", ["attention:causal=False", "attention:dim=16"])
def test_spec_cannot_override_causal_or_dim(text):
    with pytest.raises(UsageError, match=r"cannot set (causal|dim)"):
        create_block(text)


def test_options_named_like_stack_options_reach_mixer(plugin):
    block = create_block("plugin:dropout=0.25:mlp_ratio=3", mlp_ratio=1)
    assert (block.mixer.arguments, block.dropout.p, block.channel_mix.fc1.out_features) == ((0.25, 3), 0, 32)
    assert create_block("mlp:max_len=12").mixer.max_len == 12


@pytest.mark.parametrize(
    ("text", "heads"),
    [
        ("attention", 4),
        ("attention:num_heads=2", 2),
        ("attention:head_size=4", 8),
        ("plugin", 1),
        ("plugin:num_heads=2", 2),
    ],
)
def test_task_head_size_applies_unless_overridden(plugin, text, heads):
    assert create_block(text).mixer.num_heads == heads


def test_plugin_keeps_its_own_defaults(isolated_registry):
    @register_mixer("small_heads")
    class SmallHeads(Attention):
        def __init__(self, dim=512, causal=True, head_size=4, rotary=False, carried="default"):
            super().__init__(dim, causal, head_size=head_size, rotary=rotary)
            self.carried = carried

    @register_mixer("any_heads")
    class AnyHeads(Attention):
        def __init__(self, dim=512, causal=True, head_size=None):
            super().__init__(dim, causal, head_size=head_size)

    mixer = create_block("small_heads").mixer
    assert (mixer.num_heads, mixer.rotary, mixer.carried) == (8, False, "default")
    assert create_block("any_heads").mixer.num_heads == 4 and create_block("attention").mixer.rotary


@pytest.mark.parametrize(
    ("settings_class", "name", "value"),
    [
        *(
            (settings_class, "optimizer", "Muon")
            for settings_class in (GroupsSettings, CoinflipSettings, RecallSettings)
        ),
        (GroupsSettings, "channel_mix", "goose"),  # It would mix tokens.
        (GroupsSettings, "protocol", "per_length"),
    ],
)
def test_value_outside_literal_choices_is_rejected(settings_class, name, value):
    with pytest.raises(UsageError, match=f"Unknown {name} '{value}'"):
        settings_class(out=Path("unused"), **{name: value}).validate()


def test_preset_supplies_defaults_and_explicit_options_override_it(monkeypatch):
    """`--dim 64` equals the field's default, and must still override the preset."""
    received = []

    def record_settings(experiment_class, settings):
        received.append(settings)
        return {"runs": [{}]}

    monkeypatch.setattr(compare, "run_experiment", record_settings)
    assert main(["groups", "--out", "unused", "--dim", "64", "--preset", "paper"]) == 0
    (settings,) = received
    assert (settings.dim, settings.head_size, settings.max_depth, settings.max_length) == (64, 64, 4, 20)
    assert vars(settings) == vars(GroupsSettings(out=Path("unused"), preset="paper", dim=64))
