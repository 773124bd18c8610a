"""Training of rectified flows. `train`, `reflow` and `distill` share one loss and one loop."""
