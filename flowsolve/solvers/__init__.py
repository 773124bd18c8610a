"""The built-in solvers. Importing this package registers their names."""

from flowsolve.plans.solver import SOLVERS
from flowsolve.solvers.adaptive.adams import Adams
from flowsolve.solvers.adaptive.embedded import Embedded
from flowsolve.solvers.adaptive.stiff import Stiff
from flowsolve.solvers.classical import DDIM, DPMPP, IPNDM, RES2M
from flowsolve.solvers.default import Default
from flowsolve.solvers.runge_kutta import ETDRK4, RES2S, RungeKutta
from flowsolve.solvers.unipc import UniPC

__all__ = ["SOLVERS"]

# These bypass `register`, which would search the installed packages on every import.
SOLVERS.entries.update(
    default=Default(),
    euler=RungeKutta(a=[], b=[1], c=[0], order=1),
    heun=RungeKutta(a=[[1]], b=[1 / 2, 1 / 2], c=[0, 1], order=2),
    midpoint=RungeKutta(a=[[1 / 2]], b=[0, 1], c=[0, 1 / 2], order=2),
    rk4=RungeKutta(
        a=[[1 / 2], [0, 1 / 2], [0, 0, 1]],
        b=[1 / 6, 1 / 3, 1 / 3, 1 / 6],
        c=[0, 1 / 2, 1 / 2, 1],
        order=4,
    ),
    etdrk4=ETDRK4(),
    ddim=DDIM,
    dpmpp=DPMPP,
    ipndm=IPNDM,
    res_2m=RES2M,
    res_2s=RES2S(),
    unipc=UniPC(),
    adams=Adams(),
    adaptive_heun=Embedded("adaptive_heun", 2),
    fehlberg2=Embedded("fehlberg2", 2, caution=100.0),
    bosh3=Embedded("bosh3", 3),
    dopri5=Embedded("dopri5", 5),
    dopri8=Embedded("dopri8", 8),
    bdf=Stiff("BDF", 1),
    radau=Stiff("Radau", 5),
    lsoda=Stiff("LSODA", 1),
)
