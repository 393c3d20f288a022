"""Replace the attention layers of transformers models with mixers."""

from tokenmixers.errors import translate_import_error

with translate_import_error("The transformers integration", "transformers"):
    from transformers.utils.versions import require_version

    require_version("transformers>=5.27")

from tokenmixers.integrations.transformers.adapter import AttentionAdapter
from tokenmixers.integrations.transformers.convert import convert_mixers
from tokenmixers.integrations.transformers.families import TransformersFamily, register_family
from tokenmixers.integrations.transformers.models import get_swapped_class
from tokenmixers.integrations.transformers.plan import TransformersSite, plan_swap
from tokenmixers.integrations.transformers.swap import swap_mixers

__all__ = [
    "AttentionAdapter",
    "TransformersFamily",
    "TransformersSite",
    "convert_mixers",
    "get_swapped_class",
    "plan_swap",
    "register_family",
    "swap_mixers",
]
