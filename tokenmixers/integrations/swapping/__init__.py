"""The parts of a swap that timm and transformers models share: selectors, plans and stored mixer options."""
