"""Tiny checkpoints with seeded random weights, as awkward in shape as real ones."""
