"""The registry that maps names to solvers, schedules or grids."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from flowsolve.checks import one_of

T = TypeVar("T")


class Registry(Generic[T]):
    """A mapping from names to objects of one kind, which installed packages can extend.

    A package declares its objects as entry points in the group `flowsolve.<kind>s`. Each is
    imported when its name is first used.

    Args:
        kind: what the objects are, such as "solver".
        accepts: returns whether an object is of that kind.
        expected: describes the accepted objects, for error messages.
    """

    def __init__(self, kind: str, accepts: Callable[[Any], bool], expected: str) -> None:
        self.kind = kind
        self.entries: dict[str, T] = {}
        self._accepts = accepts
        self._expected = expected
        self._installed: dict[str, list[Any]] | None = None

    def register(self, name: str, entry: T, *, replace: bool = False) -> None:
        """Make `entry` available as `name`, which must be free unless `replace` is true."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"a {self.kind}'s name must be a non-empty string, not {name!r}")
        if not replace and name in self.names():
            raise ValueError(
                f"the {self.kind} {name!r} is already registered; choose another name, "
                "or pass replace=True"
            )
        self.entries[name] = self._checked(entry)

    def names(self) -> list[str]:
        """Return all names in alphabetical order, including those of installed packages."""
        return sorted(self.entries.keys() | self._entry_points().keys())

    def resolve(self, entry: str | T) -> T:
        """Return the object for a name. An object of the right kind is returned as it is."""
        if not isinstance(entry, str):
            return self._checked(entry)
        if entry not in self.entries:
            one_of(self.kind, entry, self.names())
            self.entries[entry] = self._load(entry)
        return self.entries[entry]

    def _checked(self, entry: T) -> T:
        if not self._accepts(entry):
            raise TypeError(f"a {self.kind} must be {self._expected}, not {entry!r}")
        return entry

    def _load(self, name: str) -> T:
        """Import the object that an installed package declares under this name."""
        point, *others = self._entry_points()[name]
        if others:
            raise ImportError(
                f"the {self.kind} {name!r} is both {point.value} and {others[0].value}; "
                "pass the object that you mean, or uninstall one of their packages"
            )

        try:
            return self._checked(point.load())
        except Exception as error:  # a plug-in may raise anything
            raise ImportError(
                f"the {self.kind} {name!r} failed to load from {point.value}: {error}. "
                "Fix or uninstall the package that provides it"
            ) from error

    def _entry_points(self) -> dict[str, list[Any]]:
        """Return the entry points of installed packages by name. They are looked up once."""
        if self._installed is not None:
            return self._installed

        from importlib.metadata import entry_points  # slow to import, and rarely needed

        installed: dict[str, list[Any]] = {}
        for point in entry_points(group=f"flowsolve.{self.kind}s"):
            if point.name in self.entries:
                warnings.warn(
                    f"ignoring the {self.kind} {point.name!r} from {point.value}: "
                    "the name is taken; rename the entry point",
                    stacklevel=2,
                )
            else:
                installed.setdefault(point.name, []).append(point)
        self._installed = installed
        return installed
