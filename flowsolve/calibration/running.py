# MOVED
from flowsolve.calibration.runner import Batch as Batch
from flowsolve.calibration.runner import Folder as Folder
from flowsolve.calibration.runner import Observer as Show
