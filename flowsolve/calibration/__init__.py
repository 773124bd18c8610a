"""Fitting a plan to one model, from forward calls alone."""
