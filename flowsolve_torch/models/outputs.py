# MOVED
from flowsolve_torch.models.conventions import OutputFormat as OutputFormat
