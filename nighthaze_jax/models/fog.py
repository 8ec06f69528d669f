"""The fog network: features times a multiplier, decoded into an image and its uncertainty."""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nighthaze_jax.models.inference_defaults import InferenceDefaults
from nighthaze_jax.models.layers import (
    make_conv,
    make_layer_norm,
    make_upsampling_conv,
    make_zero_head,
)
from nighthaze_jax.ops.image import pad_images, rgb_to_grayscale

MAX_ROUNDS = 8
MIN_UNCERTAINTY = 0.01  # Eq. 6 divides by it.
# With a zero bias, layer norm would make the initial features invariant to a pixel's brightness.
_BIAS_INIT = nn.initializers.normal(0.3)


class Prediction(NamedTuple):
    """The outputs of the two decoders."""

    image: jax.Array  # [n, h, w, 3]
    uncertainty: jax.Array  # [n, h, w, 1]: theta.


class FogOutputs(NamedTuple):
    """The outputs that the losses read."""

    multiplier: jax.Array  # [n, h / 4, w / 4, features]: M.
    predictions: list[Prediction]  # The initial prediction, then one per feedback round.


class Submodules(NamedTuple):
    """An architecture, as the functions that `FogNetwork.compute_outputs` connects."""

    encoder: Callable[[jax.Array], jax.Array]  # Images to features.
    multiplier: Callable[[jax.Array], jax.Array]  # Features to M.
    image_decoder: Callable[[jax.Array, jax.Array], jax.Array]  # Features and images to images.
    uncertainty_decoder: Callable[[jax.Array], jax.Array]  # Features to theta before its softplus.
    feedback_encoder: Callable[[jax.Array, jax.Array], jax.Array]  # Images and theta to features.


class FogNetwork(nn.Module):
    """The paper's network. A subclass can replace `parts`.

    Attributes:
        width: The channel count of the stem.
        depth: The number of residual blocks in the encoder.
        grey: Whether the input and output are converted to grayscale. The parameter shapes do not
            change, so the RGB network can be initialized from the grayscale one.
        multiplier: Whether to predict M. Otherwise M is 1.
        rounds: The number of feedback rounds.
    """

    width: int = 64
    depth: int = 9
    grey: bool = False
    multiplier: bool = True
    rounds: int = 0

    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @property
    def size_multiple(self) -> int:
        """The number that must divide the height and width of the input."""
        return 4

    @property
    def inference_defaults(self) -> InferenceDefaults:
        """A convolutional network has no patch grid to average out, so one pass suffices."""
        return InferenceDefaults(
            preset="fast",
            grayscale_output=self.grey,
            has_uncertainty=True,
            max_rounds=MAX_ROUNDS if self.rounds else 0,  # Otherwise there are no feedback weights.
            stage_fields=("grey", "multiplier", "rounds"),
        )

    def __call__(self, images: jax.Array) -> jax.Array:
        """Restores [n, h, w, 3] in [0, 1]."""
        return self.compute_outputs(images).predictions[-1].image

    def predict_uncertainty(self, images: jax.Array) -> jax.Array:
        """Returns the last round's theta, repeated to [n, h, w, 3]."""
        return self.compute_outputs(images).predictions[-1].uncertainty.repeat(3, axis=-1)

    @nn.compact
    def compute_outputs(self, images: jax.Array) -> FogOutputs:
        """Returns M and the prediction of every round, for [n, h, w, 3] in [0, 1]."""
        images, submodules = self.convert_color_space(images), self.parts()

        def decode_features(features: jax.Array) -> Prediction:
            theta = nn.softplus(submodules.uncertainty_decoder(features) - 1) + MIN_UNCERTAINTY
            restored = submodules.image_decoder(features, images)
            return Prediction(self.convert_color_space(restored), theta)

        features = submodules.encoder(images)
        multiplier = submodules.multiplier(features) if self.multiplier else jnp.ones_like(features)
        enhanced = features * multiplier
        predictions = [decode_features(enhanced)]
        feedback_head = make_zero_head(features.shape[-1], "feedback_head")
        for _ in range(self.rounds):
            # Only Eq. 6 trains theta. Otherwise later rounds would use it as a hidden state.
            theta = jax.lax.stop_gradient(predictions[-1].uncertainty)
            feedback_multiplier = 1 + feedback_head(submodules.feedback_encoder(images, theta))
            predictions.append(decode_features(enhanced * feedback_multiplier))
        return FogOutputs(multiplier, predictions)

    @nn.nowrap
    def convert_color_space(self, images: jax.Array) -> jax.Array:
        """Returns `images` [..., 3], with luma in every channel if `grey` is set."""
        return rgb_to_grayscale(images).repeat(3, axis=-1) if self.grey else images

    @nn.nowrap
    def parts(self) -> Submodules:
        """Returns the paper's submodules. `compute_outputs` calls it, in compact scope."""
        image_decoder = Decoder(3, self.dtype, name="image_decoder")
        feedback_encoder = Encoder(
            self.width, math.ceil(self.depth / 3), self.dtype, self.remat, name="feedback_encoder"
        )
        return Submodules(
            encoder=Encoder(self.width, self.depth, self.dtype, self.remat, name="encoder"),
            multiplier=Residual(self.dtype, name="multiplier_block"),
            image_decoder=lambda features, _: nn.sigmoid(image_decoder(features)),
            uncertainty_decoder=Decoder(1, self.dtype, name="uncertainty_decoder"),
            feedback_encoder=lambda images, theta: feedback_encoder(
                jnp.concatenate([images, theta], axis=-1)
            ),
        )


class NormedConv(nn.Module):
    """A convolution with reflection padding, normalized over each pixel's channels.

    Instance or group norm would make colors depend on the tile, and so cause seams.
    """

    features: int
    size: int = 3
    stride: int = 1
    dtype: DTypeLike = jnp.float32
    upsample: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [n, h, w, channels] to `features` channels. `upsample` doubles h and w."""
        if self.upsample:
            layer = make_upsampling_conv(
                self.features, dtype=self.dtype, bias_init=_BIAS_INIT, name="conv"
            )
            x = layer(x)
        else:
            x = _apply_reflect_conv(x, self.features, self.size, self.stride, self.dtype)
        return make_layer_norm("norm", self.dtype)(x)


class Residual(nn.Module):
    """A residual branch of two 3x3 convolutions."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [n, h, w, channels] to the same shape."""
        hidden = nn.relu(NormedConv(x.shape[-1], dtype=self.dtype, name="first")(x))
        return x + NormedConv(x.shape[-1], dtype=self.dtype, name="second")(hidden)


class Encoder(nn.Module):
    """A 7x7 stem, two stride-2 convolutions and `depth` residual blocks."""

    width: int
    depth: int
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps [n, h, w, channels] in [0, 1] to [n, h / 4, w / 4, 4 * width]."""
        # The contrast that remains in dense fog is below the rounding error of bfloat16.
        with jax.default_matmul_precision("highest"):
            x = nn.relu(NormedConv(self.width, 7, name="stem")(2 * images - 1))
        for level in range(2):
            x = nn.relu(NormedConv(2 * x.shape[-1], 3, 2, self.dtype, name=f"down_{level}")(x))
        block = nn.remat(Residual) if self.remat else Residual
        for i in range(self.depth):
            x = block(self.dtype, name=f"blocks_{i}")(x)
        return x


class Decoder(nn.Module):
    """Two upsampling convolutions and a 7x7 output convolution."""

    channels: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [n, h, w, features] to float32 [n, 4 * h, 4 * w, channels]."""
        for level in range(2):
            layer = NormedConv(
                x.shape[-1] // 2, dtype=self.dtype, upsample=True, name=f"up_{level}"
            )
            x = nn.relu(layer(x))
        return _apply_reflect_conv(x, self.channels, 7, 1, jnp.float32)


def _apply_reflect_conv(
    x: jax.Array, features: int, size: int, stride: int, dtype: DTypeLike
) -> jax.Array:
    layer = make_conv(features, size, stride, dtype=dtype, bias_init=_BIAS_INIT, name="conv")
    return layer(pad_images(x, size // 2, "reflect"))
