"""The parts of `flowsolve_torch.Scheduler`."""
