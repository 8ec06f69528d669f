"""A random-access source of procedurally rendered images."""

import functools
from collections.abc import Callable

import numpy as np


class SceneSource:
    """A source that renders each image on first access and caches it.

    Args:
        count: The number of images.
        kind: The label in the `repr`, which a resumed run compares.
        render_scene: A deterministic function from an index in [0, count) to an image.
    """

    def __init__(self, count: int, kind: str, render_scene: Callable[[int], np.ndarray]) -> None:
        self._count, self._kind = count, kind
        self._render_scene = functools.cache(render_scene)

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"{self._count} built-in {self._kind} scenes"

    def __getitem__(self, index: int) -> np.ndarray:
        return self._render_scene(range(self._count)[index])
