"""Rectified-flow training: one loss and one loop, for training, reflow and distillation."""
