"""What a module declares about its use in inference."""

import dataclasses

import flax.linen as nn


@dataclasses.dataclass(frozen=True)
class InferenceDefaults:
    """The value of a module's optional `inference_defaults` attribute or property.

    Attributes:
        preset: The default tiling preset.
        single_row_suffices: Whether one row of closely spaced windows can replace shifted passes
            when a window spans the short side of the image.
        can_dehaze: Whether the output is a restored image.
        grayscale_output: Whether the output has three equal channels.
        has_uncertainty: Whether the module has a `predict_uncertainty` method.
        max_rounds: The largest valid value of the `rounds` field, or None if there is no field.
        stage_fields: Fields that the training stage sets. A model file's values override them.
    """

    preset: str = "fine"
    single_row_suffices: bool = False
    can_dehaze: bool = True
    grayscale_output: bool = False
    has_uncertainty: bool = False
    max_rounds: int | None = None
    stage_fields: tuple[str, ...] = ()


def get_inference_defaults(module: nn.Module) -> InferenceDefaults:
    """Returns what `module` declares, or `InferenceDefaults()`.

    A subclass inherits everything except `preset` and `single_row_suffices`, which hold only for
    the architecture that they were measured on.
    """
    fallback = InferenceDefaults()
    declared = getattr(module, "inference_defaults", fallback)
    if "inference_defaults" in vars(type(module)):
        return declared
    return dataclasses.replace(
        declared, preset=fallback.preset, single_row_suffices=fallback.single_row_suffices
    )
