# MOVED
from flowsolve.plans.plan_file import load as load
from flowsolve.plans.plan_file import read_document as opened  # noqa: F401
from flowsolve.plans.plan_file import save as save
from flowsolve.plans.plan_file import with_checksum as sealed  # noqa: F401
