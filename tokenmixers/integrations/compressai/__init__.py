"""Mixers in CompressAI's codecs: swapped into its models, or as the context model of a latent codec."""

import warnings

from tokenmixers.errors import translate_import_error

with (
    translate_import_error("The CompressAI integration, for Python 3.12 or older,", "compressai"),
    warnings.catch_warnings(),
):
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # Only CompressAI could act on it.
    import compressai.models  # noqa: F401
    import constriction  # noqa: F401

from tokenmixers.integrations.coding import DecodeError
from tokenmixers.integrations.compressai.checkpoint import load_model, restore, save_model
from tokenmixers.integrations.compressai.hyper import ExactHyperLatentCodec
from tokenmixers.integrations.compressai.latent_codec import MixerLatentCodec
from tokenmixers.integrations.compressai.model import MixerHyperprior
from tokenmixers.integrations.compressai.plan import CodecSite, plan_swap
from tokenmixers.integrations.compressai.swap import swap_mixers

__all__ = [
    "CodecSite",
    "DecodeError",
    "ExactHyperLatentCodec",
    "MixerHyperprior",
    "MixerLatentCodec",
    "load_model",
    "plan_swap",
    "restore",
    "save_model",
    "swap_mixers",
]
