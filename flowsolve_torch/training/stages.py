# MOVED
from flowsolve_torch.training.distill import distill as distill
from flowsolve_torch.training.reflow import MAX_ROUNDS as MAX_ROUNDS
from flowsolve_torch.training.reflow import reflow as reflow
from flowsolve_torch.training.train import train as train
