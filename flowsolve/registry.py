"""Names for solvers, schedules and grids, from code or from installed packages."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from flowsolve.checks import one_of

T = TypeVar("T")


class Registry(Generic[T]):
    """Maps names to objects of one kind. Entry points in `flowsolve.<kind>s` load on first use."""

    def __init__(self, kind: str, accepts: Callable[[Any], bool], expected: str) -> None:
        self.kind = kind
        self.entries: dict[str, T] = {}
        self._accepts = accepts
        self._expected = expected
        self._installed: dict[str, Any] | None = None

    def register(self, name: str, entry: T, *, replace: bool = False) -> None:
        """Make `entry` available as `name`. A taken name is refused unless `replace` is set."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"a {self.kind}'s name must be a non-empty string, not {name!r}")
        if not replace and name in self.names():
            raise ValueError(
                f"the {self.kind} {name!r} is already registered; choose another name, "
                "or pass replace=True"
            )
        self.entries[name] = self._checked(entry)

    def names(self) -> list[str]:
        """Every registered name."""
        return sorted({*self.entries, *self._entry_points()})

    def resolve(self, entry: str | T) -> T:
        """The object for a name, or the object itself."""
        if not isinstance(entry, str):
            return self._checked(entry)
        if entry not in self.entries:
            one_of(self.kind, entry, self.names())
            point, *rivals = self._entry_points()[entry]
            if rivals:
                raise ImportError(
                    f"the {self.kind} {entry!r} is both {point.value} and {rivals[0].value}; "
                    "pass the object that you mean, or uninstall one of their packages"
                )
            try:
                self.entries[entry] = self._checked(point.load())
            except Exception as error:  # a plug-in may raise anything
                raise ImportError(
                    f"the {self.kind} {entry!r} failed to load from {point.value}: {error}. "
                    "Fix or uninstall the package that provides it"
                ) from error
        return self.entries[entry]

    def _checked(self, entry: T) -> T:
        if not self._accepts(entry):
            raise TypeError(f"a {self.kind} must be {self._expected}, not {entry!r}")
        return entry

    def _entry_points(self) -> dict[str, Any]:
        if self._installed is None:
            from importlib.metadata import entry_points

            found: dict[str, Any] = {}
            for point in entry_points(group=f"flowsolve.{self.kind}s"):
                if point.name in self.entries:
                    warnings.warn(
                        f"refused the {self.kind} {point.name!r} from {point.value}: "
                        "the name is taken; rename the entry point",
                        stacklevel=2,
                    )
                else:
                    found.setdefault(point.name, []).append(point)
            self._installed = found
        return self._installed
