# MOVED
from flowsolve.calibration.observations import rms_distances as distances
