"""The built-in solvers. Importing this package registers their names."""

from flowsolve.plans.solver import SOLVERS
from flowsolve.solvers.adaptive.adams import Adams
from flowsolve.solvers.adaptive.embedded import Pair
from flowsolve.solvers.adaptive.solver import AdamsSolver, Adaptive
from flowsolve.solvers.adaptive.stiff import LSODA, Implicit
from flowsolve.solvers.adaptive.tableaus import TABLEAUS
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
    adams=AdamsSolver(Adams()),
    adaptive_heun=Adaptive(Pair(TABLEAUS["adaptive_heun"], 2)),
    fehlberg2=Adaptive(Pair(TABLEAUS["fehlberg2"], 2, underestimation=100.0)),
    bosh3=Adaptive(Pair(TABLEAUS["bosh3"], 3)),
    dopri5=Adaptive(Pair(TABLEAUS["dopri5"], 5)),
    dopri8=Adaptive(Pair(TABLEAUS["dopri8"], 8)),
    bdf=Adaptive(Implicit("BDF", 1)),
    radau=Adaptive(Implicit("Radau", 5)),
    lsoda=Adaptive(LSODA),
)
