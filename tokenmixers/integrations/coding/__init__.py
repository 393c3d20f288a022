"""Range coding of integer symbols under a model's distributions, with the same result on every machine."""

from tokenmixers.errors import translate_import_error

with translate_import_error("Range coding", "experiments"):
    import constriction  # noqa: F401

from tokenmixers.integrations.coding.distributions import Distribution, Gaussian, Laplace
from tokenmixers.integrations.coding.symbols import DecodeError, NonFiniteError, SymbolReader, SymbolWriter

__all__ = ["DecodeError", "Distribution", "Gaussian", "Laplace", "NonFiniteError", "SymbolReader", "SymbolWriter"]
