"""Token mixers compared in a video entropy model, after ATEM."""
