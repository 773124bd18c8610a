# MOVED
from flowsolve.calibration.calibrator import Calibration as Calibration
