"""Procedural night scenes, so that `demo` and `test` need no download."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from nighthaze_jax.input_pipeline.synthetic.scene_source import SceneSource

_HEIGHT, _WIDTH = 384, 512  # The canvas size. Downscaling from it antialiases the edges.
_LIGHT_COLORS = np.array([[255, 190, 100], [255, 225, 160], [255, 250, 235], [190, 220, 255]])
_MOON_COLOR = _LIGHT_COLORS[2]
_SIGN_COLORS = np.array(
    [[255, 60, 70], [60, 220, 255], [255, 90, 220], [90, 255, 140], [255, 170, 40]]
)


class NightScenes(SceneSource):
    """A source of `count` results of `render_night_scene`."""

    def __init__(self, count: int, size: int, seed: int) -> None:
        super().__init__(
            count, "night", lambda i: render_night_scene(np.random.default_rng([seed, i]), size)
        )


def render_night_scene(rng: np.random.Generator, size: int) -> np.ndarray:
    """Returns a city street at night, as uint8 RGB [size, 4 * size // 3, 3]."""
    horizon = int(_HEIGHT * rng.uniform(0.62, 0.8))
    sky = np.linspace(0.25, 1, _HEIGHT)[:, None, None] * rng.uniform([5, 8, 20], [45, 45, 90])
    image = Image.fromarray(sky.astype(np.uint8)).resize((_WIDTH, _HEIGHT))
    canvas = ImageDraw.Draw(image)
    if rng.random() < 0.4:
        moon_center = rng.uniform(0, _WIDTH), rng.uniform(20, 90)
        canvas.circle(moon_center, rng.uniform(8, 20), _convert_color(_MOON_COLOR))
    for scale in (0.5, 0.75, 1.0):  # Three rows of buildings, from far to near.
        left = rng.uniform(-40, 0)
        while left < _WIDTH:
            left = _draw_building(canvas, rng, left, horizon, scale) + rng.uniform(0, 70 * scale)
    _draw_road_reflection(image, rng, horizon)
    for _ in range(rng.integers(2, 6)):
        _draw_streetlight(canvas, rng, horizon)
    return np.asarray(image.resize((size * _WIDTH // _HEIGHT, size), Image.Resampling.BILINEAR))


def _draw_building(
    canvas: ImageDraw.ImageDraw, rng: np.random.Generator, left: float, bottom: int, scale: float
) -> float:
    """Draws one building and returns the x coordinate of its right edge."""
    right = left + rng.uniform(60, 130) * scale
    top = bottom * rng.uniform(0.1, 0.7)
    color = rng.choice(_LIGHT_COLORS)
    wall_brightness = rng.uniform(0.3, 0.6) if rng.random() < 0.3 else rng.uniform(0.02, 0.18)
    canvas.rectangle((left, top, right, bottom), _convert_color(color * wall_brightness * scale))

    stride_x, stride_y = rng.uniform(14, 26) * scale, rng.uniform(18, 30) * scale
    lit_probability = rng.uniform(0.2, 0.7)
    for y in np.arange(top + stride_y / 2, bottom - stride_y, stride_y):
        for x in np.arange(left + stride_x / 2, right - stride_x * 0.8, stride_x):
            is_lit = rng.random() < lit_probability
            brightness = rng.uniform(0.5, 1) if is_lit else 0.4 * wall_brightness
            window = (x, y, x + 0.6 * stride_x, y + 0.55 * stride_y)
            canvas.rectangle(window, _convert_color(color * brightness))
    if rng.random() < 0.4 * scale:
        y = rng.uniform(top, bottom - 20)
        sign = (left + 6, y, (left + right) / 2 + 12, y + rng.uniform(8, 20))
        canvas.rounded_rectangle(sign, 3, _convert_color(rng.choice(_SIGN_COLORS)))
    return right


def _draw_road_reflection(image: Image.Image, rng: np.random.Generator, horizon: int) -> None:
    mirrored = image.crop((0, 2 * horizon - _HEIGHT, _WIDTH, horizon))
    mirrored = mirrored.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    reflection = np.asarray(mirrored.filter(ImageFilter.BoxBlur((2, 8))))
    row_gains = rng.uniform(0.25, 0.6) * rng.uniform(0.8, 1.1, (len(reflection), 1, 1))
    image.paste(Image.fromarray((reflection * row_gains + 6).astype(np.uint8)), (0, horizon))


def _draw_streetlight(canvas: ImageDraw.ImageDraw, rng: np.random.Generator, horizon: int) -> None:
    x, bottom = rng.uniform(0, _WIDTH), rng.uniform(horizon, _HEIGHT)
    height = 50 + 1.2 * (bottom - horizon)
    top = bottom - height
    canvas.line((x, bottom, x, top), (45, 45, 50), width=3)
    canvas.circle((x, top), height / 14, _convert_color(rng.choice(_LIGHT_COLORS)))
    canvas.circle((x, top), height / 20, (255, 255, 255))


def _convert_color(color: np.ndarray) -> tuple[int, ...]:
    """Converts RGB [3] to the tuple of integers that Pillow requires."""
    return tuple(color.astype(int).tolist())
