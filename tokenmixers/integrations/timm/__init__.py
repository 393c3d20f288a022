"""Replace the token mixers of timm models. Importing `.models` also registers them with `timm.create_model`."""

from tokenmixers.integrations.timm.adapter import MixerAdapter
from tokenmixers.integrations.timm.convert import convert_mixers
from tokenmixers.integrations.timm.families import Family, register_block
from tokenmixers.integrations.timm.plan import Plan, plan_swap
from tokenmixers.integrations.timm.sites import PlannedSite
from tokenmixers.integrations.timm.swap import PartialSwapWarning, swap_mixers

__all__ = [
    "Family",
    "MixerAdapter",
    "PartialSwapWarning",
    "Plan",
    "PlannedSite",
    "convert_mixers",
    "plan_swap",
    "register_block",
    "swap_mixers",
]
