"""The commands' progress bars."""

from typing import Any


def progress_bar(**options: Any) -> Any:
    """It is drawn only on a terminal, and cleared when it ends."""
    from tqdm import tqdm

    return tqdm(disable=None, leave=False, **options)
