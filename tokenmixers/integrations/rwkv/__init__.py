"""RWKV language models, versions 4 to 7, in the official file format."""

from tokenmixers.integrations.rwkv.config import RWKVConfig
from tokenmixers.integrations.rwkv.loading import load_rwkv
from tokenmixers.integrations.rwkv.model import RWKVLanguageModel, create_rwkv

__all__ = ["RWKVConfig", "RWKVLanguageModel", "create_rwkv", "load_rwkv"]
