"""A plan as versioned JSON. Floats are written with all their digits, so they load bit for bit."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from flowsolve.checks import finite_numbers, whole_number
from flowsolve.equations.breaks import Breaks
from flowsolve.files import write_atomically
from flowsolve.plans.grids import checked_times
from flowsolve.plans.report import Report
from flowsolve.plans.tape import Row, output_of

if TYPE_CHECKING:
    from flowsolve.plans.plan import Plan

FORMAT, VERSION = "flowsolve-plan", 2
"""Version 2 adds `noise`, `breaks` and the report's `scope`. A plan with none is written as 1."""
MAX_BYTES = 64 * 2**20
T = TypeVar("T")


def encode(plan: Plan) -> dict[str, Any]:
    if plan.green is not None:
        raise ValueError("a plan that holds a LinearODE's A cannot be saved; make it again from A")
    content = {
        "format": FORMAT,
        "version": 1,
        "schedule": plan.schedule,
        "fingerprint": plan.fingerprint,
        "times": plan.times,
        "query_times": plan.query_times,
        "convergence_order": plan.convergence_order,
        "report": plan.report and plan.report.to_dict(),
        "rows": [{"form": row.form, "next": row.next, "reached": row.reached} for row in plan.rows],
    }
    if plan.breaks.times:
        content["breaks"] = plan.breaks.times
    has_scope = plan.report and plan.report.scope
    if has_scope or plan.breaks.times or any(row.noise for row in plan.rows):
        content.update(version=2, noise=[row.noise for row in plan.rows])
    return sealed(content)


def sealed(document: Mapping[str, Any]) -> dict[str, Any]:
    """The document in plain JSON values, with the checksum of its content."""
    content = {key: value for key, value in document.items() if key != "sha256"}
    text = json.dumps(content, sort_keys=True, allow_nan=False)
    # Numbers are hashed as floats, so an editor that writes 1.0 as 1 does no damage.
    canonical = json.dumps(json.loads(text, parse_float=_number, parse_int=_number))
    return {
        **json.loads(json.dumps(content)),
        "sha256": hashlib.sha256(canonical.encode()).hexdigest(),
    }


def decode(document: object, kind: type[Plan]) -> Plan:
    def read(fields: Mapping[str, Any]) -> Plan:
        plan = _read(fields, kind)
        if encode(plan)["sha256"] != fields["sha256"]:
            raise ValueError("its checksum does not match")
        return plan

    return opened(document, "plan", VERSION, read)


def opened(document: object, noun: str, version: int, read: Callable[[Mapping[str, Any]], T]) -> T:
    """`read(document)`, with a clear error for another format, a later version or damage."""
    found = document.get("format") if isinstance(document, Mapping) else None
    if found == f"flowsolve-{(other := 'profile' if noun == 'plan' else 'plan')}":
        raise ValueError(f"this is a {other}, not a {noun}; open it with fs.{other.title()}.load")
    if not isinstance(document, Mapping) or found != f"flowsolve-{noun}":
        raise ValueError(f"this is not a flowsolve {noun}; make one with fs.calibrate")
    if document.get("version") not in range(1, version + 1):
        raise ValueError(
            f"this {noun} has format version {document.get('version')!r}, and this release reads "
            f"up to version {version}; upgrade flowsolve"
        )
    try:
        return read(document)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(
            f"this {noun} is damaged ({reason}); restore it or calibrate again"
        ) from None


def _read(document: Mapping[str, Any], kind: type[Plan]) -> Plan:
    def terms(pairs: Any, call: int) -> Any:
        return tuple((whole_number("a lag", lag, 0, output_of(call)), float(w)) for lag, w in pairs)

    def row(call: int, fields: Mapping[str, Any]) -> Row:
        form: Any = fields["form"]
        return Row(
            form if form == "velocity" else finite_numbers("a form", form),  # type: ignore[arg-type]
            terms(fields["next"], call),
            tuple(None if each is None else terms(each, call) for each in fields["reached"]),
            float(document["noise"][call]) if document["version"] > 1 else 0.0,
        )

    report = document["report"]
    return kind(
        checked_times("times", document["times"]),
        finite_numbers("query_times", document["query_times"]),
        tuple(row(call, fields) for call, fields in enumerate(document["rows"])),
        whole_number("convergence_order", document["convergence_order"]),
        document["schedule"],
        finite_numbers("fingerprint", document["fingerprint"]),
        report and Report.from_dict(report),
        breaks=Breaks.read(document.get("breaks")),
    )


def save(document: Mapping[str, Any], path: str | os.PathLike[str], overwrite: bool) -> None:
    write_atomically(path, json.dumps(document).encode() + b"\n", overwrite=overwrite)


def load(path: str | os.PathLike[str], read: Callable[[Any], T]) -> T:
    path = Path(path)
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MiB, so it is no plan or profile")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged or of another kind: it is not JSON ({error})"
        ) from None
    try:
        return read(document)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _number(text: str) -> float:
    return float(text) + 0.0  # and -0.0 as 0.0
