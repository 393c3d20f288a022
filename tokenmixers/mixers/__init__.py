"""The Mixer interface, the built-in mixers, their registry, and blocks and stacks. Importing a mixer registers it."""

from tokenmixers.mixers.attention import Attention
from tokenmixers.mixers.base import Capabilities, Context, Mixer, MixerFactory, Site
from tokenmixers.mixers.cnn import CNN
from tokenmixers.mixers.deltaproduct import DeltaProduct
from tokenmixers.mixers.factory import create_mixer, create_stack, mixer_factory
from tokenmixers.mixers.gated_deltanet import GatedDeltaNet
from tokenmixers.mixers.gla import GLA
from tokenmixers.mixers.identity import Identity
from tokenmixers.mixers.kda import KDA
from tokenmixers.mixers.mamba import Mamba
from tokenmixers.mixers.mamba2 import Mamba2
from tokenmixers.mixers.mlp import TokenMLP
from tokenmixers.mixers.pooling import Pooling
from tokenmixers.mixers.registry import get_mixer_class, list_aliases, list_mixers, register_mixer
from tokenmixers.mixers.rnn import GRU, RNN
from tokenmixers.mixers.rwkv.channel_mix import ChannelMix
from tokenmixers.mixers.rwkv.eagle import Eagle
from tokenmixers.mixers.rwkv.finch import Finch
from tokenmixers.mixers.rwkv.goose import Goose
from tokenmixers.mixers.rwkv.rwkv4 import RWKV4
from tokenmixers.mixers.s4d import S4D
from tokenmixers.mixers.spec import validate_option_names
from tokenmixers.mixers.stack import MixerBlock, MixerStack

__all__ = [
    "CNN",
    "GLA",
    "GRU",
    "KDA",
    "RNN",
    "RWKV4",
    "S4D",
    "Attention",
    "Capabilities",
    "ChannelMix",
    "Context",
    "DeltaProduct",
    "Eagle",
    "Finch",
    "GatedDeltaNet",
    "Goose",
    "Identity",
    "Mamba",
    "Mamba2",
    "Mixer",
    "MixerBlock",
    "MixerFactory",
    "MixerStack",
    "Pooling",
    "Site",
    "TokenMLP",
    "create_mixer",
    "create_stack",
    "get_mixer_class",
    "list_aliases",
    "list_mixers",
    "mixer_factory",
    "register_mixer",
    "validate_option_names",
]
