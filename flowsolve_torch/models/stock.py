"""Which of diffusers' scheduler classes made a config that was never saved, and so names none."""

import gc
import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from flowsolve_torch.models.dialects import diffusers_class


def classes_with_keys(config: Mapping[str, Any]) -> Sequence[str]:
    """A class's arguments lead its config."""
    if "_use_default_values" not in config and not diffusers_class(config):
        return ()
    keys, classes = [key for key in config if not key.startswith("_")], _classes_by_arguments()
    leads = (frozenset(keys[:count]) for count in range(len(keys), 0, -1))
    return next((classes[lead] for lead in leads if lead in classes), ())


def maker_among(names: Sequence[str], config: Mapping[str, Any]) -> str:
    """Of classes with the same arguments and other steps, such as LCM's and TCD's."""
    # An argument that was left out is the very object in its class's signature.
    left_out = config.get("_use_default_values", ())
    makers = [
        name
        for name in names
        if all(config.get(key) is _defaults()[name].get(key) for key in left_out)
    ]
    if len(makers) != 1:  # only the scheduler that holds the config can tell
        holders = (each for each in gc.get_objects() if type(each).__name__ in names)
        makers = [type(each).__name__ for each in holders if each.config is config]
    if not makers:
        raise ValueError(
            f"this config may be {' or '.join(names)}'s, whose steps differ; pass the scheduler "
            "itself in place of its config"
        )
    return makers[0]


@cache
def _defaults() -> dict[str, dict[str, Any]]:
    """Of each class's arguments."""
    from diffusers import schedulers

    return {
        name: {
            key: parameter.default
            for key, parameter in inspect.signature(getattr(schedulers, name)).parameters.items()
            if key != "kwargs"
        }
        for name in dir(schedulers)
        if name.endswith("Scheduler") and not name.startswith("Flax")
    }


@cache
def _classes_by_arguments() -> dict[frozenset[str], list[str]]:
    classes: dict[frozenset[str], list[str]] = {}
    for name, defaults in _defaults().items():
        classes.setdefault(frozenset(defaults), []).append(name)
    return classes
