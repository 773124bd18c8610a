"""Reading a cost off a work-precision curve."""

import math

import numpy as np


def cost_for(points, error):
    """From the (cost, error) that no cheaper run beats, linearly in the logarithms.

    NaN where no run is that accurate.
    """
    front = []
    for cost, achieved in sorted(map(tuple, points)):
        if achieved < (front[-1][1] if front else math.inf):
            front.append((cost, max(achieved, 1e-16)))
    costs, errors = np.log(front[::-1]).T
    return math.exp(np.interp(math.log(error), errors, costs, left=math.nan))
