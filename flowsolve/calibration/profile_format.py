"""A profile as versioned JSON. Its tables are base64, and load bit for bit."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.calibration.checking import ProfileReport
from flowsolve.calibration.surrogate import Path, Secants, Surrogate
from flowsolve.plans.plan_format import opened, sealed
from flowsolve.plans.report import Report

if TYPE_CHECKING:
    from flowsolve.calibration.profile import Profile

FORMAT, VERSION = "flowsolve-profile", 1
_NUMBERS = ("scale", "caution", "roundoff", "history", "most_calls")
_MOST_ROWS = 1000


def encode(profile: Profile) -> dict[str, Any]:
    report, surrogate = profile.report.to_dict(), profile.surrogate
    content = {
        "format": FORMAT,
        "version": VERSION,
        "schedule": profile.schedule,
        "fingerprint": profile.fingerprint,
        **{name: getattr(profile, name) for name in _NUMBERS},
        "checks": report.pop("checks"),
        "report": report,
        "path": {name: _packed(table) for name, table in vars(surrogate.path).items()},
        "secants": {name: _packed(table) for name, table in surrogate.secants._asdict().items()},
    }
    return sealed(content)


def decode(document: object, kind: type[Profile]) -> Profile:
    def read(fields: Mapping[str, Any]) -> Profile:
        if sealed(fields)["sha256"] != fields["sha256"]:
            raise ValueError("its checksum does not match")
        path, secants = (
            {name: _unpacked(**table) for name, table in fields[part].items()}
            for part in ("path", "secants")
        )
        return kind(
            Surrogate(Path(**path), Secants(**secants)),
            *(float(fields["scale"]), float(fields["caution"]), float(fields["roundoff"])),
            *(int(fields["history"]), int(fields["most_calls"])),
            *(fields["schedule"], tuple(fields["fingerprint"])),
            ProfileReport.of(Report.from_dict(fields["report"]), fields["checks"]),
        )

    return opened(document, "profile", VERSION, read)


def _packed(table: Array) -> dict[str, Any]:
    return {"shape": table.shape, "data": base64.b64encode(table.astype("<f8").tobytes()).decode()}


def _unpacked(shape: list[int], data: str) -> Array:
    table = np.frombuffer(base64.b64decode(data), "<f8").reshape(shape)
    if max(table.shape) > _MOST_ROWS:
        raise ValueError(f"a table has over {_MOST_ROWS} rows")
    return table
