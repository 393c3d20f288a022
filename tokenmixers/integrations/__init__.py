"""Mixers inside other libraries' models and our own backbones."""
