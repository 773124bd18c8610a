"""A solver and a schedule. The entry points in pyproject.toml give them their names."""

import math

import flowsolve as fs

# Ralston's third-order method.
ralston3 = fs.RungeKutta(
    a=[[1 / 2], [0, 3 / 4]],
    b=[2 / 9, 1 / 3, 4 / 9],
    c=[0, 1 / 2, 3 / 4],
    order=3,
)

# A quarter circle from noise to data.
trig = fs.Schedule(
    alpha=lambda t: math.sin(math.pi / 2 * t),
    sigma=lambda t: math.cos(math.pi / 2 * t),
    name="trig",
)
