"""What the experiments on token sequences share: settings with presets, a model and a base class."""
