"""The parts of `convert_mixers` that the timm and the transformers integrations share."""
