import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the states are small, and tests run side by side
os.environ.setdefault("MPLBACKEND", "agg")

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")
