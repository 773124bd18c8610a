# MOVED
from flowsolve.calibration.budget import PROBE_CALLS as PROBE_CALLS
from flowsolve.calibration.budget import choose_config as afford
from flowsolve.calibration.budget import held_out_count as held_out_of
from flowsolve.calibration.budget import read_call_counts as read_budgets
