"""Token mixers behind one interface."""

from tokenmixers.contract.check import ContractError, check_mixer
from tokenmixers.errors import UsageError
from tokenmixers.integrations.dispatch import convert_mixers, swap_mixers
from tokenmixers.integrations.transformers_hook import install_import_hook
from tokenmixers.mixers import Capabilities, Context, Mixer, MixerBlock, MixerStack, Site
from tokenmixers.mixers.factory import create_mixer, create_stack, mixer_factory
from tokenmixers.mixers.registry import list_mixers, register_mixer

install_import_hook()

__version__ = "0.3.0"

__all__ = [
    "Capabilities",
    "Context",
    "ContractError",
    "Mixer",
    "MixerBlock",
    "MixerStack",
    "Site",
    "UsageError",
    "check_mixer",
    "convert_mixers",
    "create_mixer",
    "create_stack",
    "list_mixers",
    "mixer_factory",
    "register_mixer",
    "swap_mixers",
]
