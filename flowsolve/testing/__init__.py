"""Check solvers and schedules in your own test suite."""
