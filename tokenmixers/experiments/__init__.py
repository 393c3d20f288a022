"""Experiments that compare mixers, with their shared runner, training loop and report writer."""

EXTRA_PACKAGES = (
    "av", "bjontegaard", "constriction", "filelock", "jinja2", "matplotlib", "natsort", "PIL",
    "scipy", "skimage",
)  # fmt: skip
"""The import names of the `experiments` extra. The command line turns a failed import of one into an install hint."""
