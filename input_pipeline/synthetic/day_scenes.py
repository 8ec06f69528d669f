"""Procedural landscapes with depth, so that the fog stages' `demo` and `test` need no download."""

import numpy as np
from PIL import Image, ImageDraw

from nighthaze_jax.input_pipeline.sources.depth import append_depth_channel
from nighthaze_jax.input_pipeline.synthetic.scene_source import SceneSource

_HEIGHT, _WIDTH = 288, 384  # The canvas size. Downscaling from it antialiases the edges.
_DEPTH_SCALE = 600  # Ground depth in meters, times its distance in pixels from the vanishing line.
_VANISHING_OFFSET = 12  # The vanishing line's distance above the horizon, in pixels.


class DayScenes(SceneSource):
    """Daytime villages as uint16 RGB and depth [size, 4 * size // 3, 4]; see `DepthImageSource`."""

    def __init__(self, count: int, size: int, seed: int) -> None:
        super().__init__(
            count, "day", lambda i: _render_day_scene(np.random.default_rng([seed, i]), size)
        )


class _DepthCanvas:
    """An RGB image and its inverse depth map, which are drawn to together."""

    def __init__(self, colors: np.ndarray, depth: np.ndarray) -> None:
        self.image = Image.fromarray(colors.clip(0, 255).astype(np.uint8))
        self.inverse_depth = Image.fromarray(1 / depth.astype(np.float32)).copy()

    def draw_shape(self, shape: str, points: list[float], color: np.ndarray, depth: float) -> None:
        """Fills `points` with the `ImageDraw` method named `shape`, at `depth` meters."""
        getattr(ImageDraw.Draw(self.image), shape)(points, tuple(color.astype(int).tolist()))
        getattr(ImageDraw.Draw(self.inverse_depth), shape)(points, 1 / depth)


def _render_day_scene(rng: np.random.Generator, size: int) -> np.ndarray:
    horizon = int(_HEIGHT * rng.uniform(0.25, 0.5))
    rows = np.arange(_HEIGHT)[:, None].repeat(_WIDTH, axis=1)
    sky = rng.uniform([110, 150, 200], [180, 200, 245]) + 0.4 * rows[..., None]
    texture = rng.uniform(0.75, 1.25, (_HEIGHT // 4, _WIDTH // 8, 1)).repeat(4, 0).repeat(8, 1)
    grass = rng.uniform([50, 80, 20], [120, 130, 60]) * texture
    canvas = _DepthCanvas(
        np.where(rows[..., None] < horizon, sky, grass),
        _DEPTH_SCALE / np.maximum(rows - horizon + _VANISHING_OFFSET, 0.6),
    )
    # Sorted from far to near, so that near objects occlude far ones.
    for offset in np.sort(rng.uniform(0, 1, rng.integers(10, 20)) ** 2) * (_HEIGHT - horizon):
        draw_object = _draw_house if rng.random() < 0.45 else _draw_tree
        depth = _DEPTH_SCALE / (offset + _VANISHING_OFFSET)
        draw_object(canvas, rng, rng.uniform(0, _WIDTH), horizon + offset, depth)

    image, inverse_depth = (
        np.asarray(layer.resize((size * _WIDTH // _HEIGHT, size), Image.Resampling.BILINEAR))
        for layer in (canvas.image, canvas.inverse_depth)
    )
    return append_depth_channel(image, 1 / inverse_depth)


def _draw_house(
    canvas: _DepthCanvas, rng: np.random.Generator, x: float, bottom: float, depth: float
) -> None:
    half_width, height = rng.uniform([25, 35], [50, 70]) * (9 / depth) ** 0.6
    top = bottom - height
    wall_color = rng.uniform(110, 235) * rng.uniform([0.9, 0.75, 0.55], 1)
    canvas.draw_shape("rectangle", [x - half_width, top, x + half_width, bottom], wall_color, depth)
    roof = [x - 1.15 * half_width, top, x, top - 0.7 * half_width, x + 1.15 * half_width, top]
    canvas.draw_shape("polygon", roof, rng.uniform([60, 25, 20], [180, 70, 60]), depth)
    window_color = rng.uniform(10, 60, 3)
    for left in x + half_width * np.array([-0.8, -0.2, 0.4]):
        for y in top + height * np.array([0.15, 0.55]):
            window = [left, y, left + 0.4 * half_width, y + 0.25 * height]
            canvas.draw_shape("rectangle", window, window_color, depth)


def _draw_tree(
    canvas: _DepthCanvas, rng: np.random.Generator, x: float, bottom: float, depth: float
) -> None:
    height = rng.uniform(50, 90) * (9 / depth) ** 0.6
    trunk = [x - height / 20, bottom - height, x + height / 20, bottom]
    canvas.draw_shape("rectangle", trunk, rng.uniform([35, 25, 10], [80, 55, 30]), depth)
    leaf_color, radius = rng.uniform([15, 60, 10], [110, 130, 50]), height / 7
    for center_x, center_y in rng.normal([x, bottom - height], height / 6, (12, 2)):
        bounds = [center_x - radius, center_y - radius, center_x + radius, center_y + radius]
        canvas.draw_shape("ellipse", bounds, leaf_color * rng.uniform(0.5, 1.3), depth)
