"""Tiling presets, which trade run time against agreement with a stride of 4.

Windows 4 px apart differ mostly in the phase of the patch grid. A few sparse passes, each shifted
by a different number of quarter patches, therefore approximate a stride of 4.
"""

import itertools

_OMITTED_SHIFTS = ((0, 2), (1, 1), (2, 0), (3, 3))
# The (vertical, horizontal) shift of each pass, in quarters of a patch.
QUARTER_SHIFTS = {
    "fast": ((0, 0),),
    "balanced": ((0, 0), (1, 2), (2, 1), (3, 3)),
    "fine": tuple(
        pair for pair in itertools.product(range(4), repeat=2) if pair not in _OMITTED_SHIFTS
    ),
}
DENSE_PRESET = "dense"  # A stride of 4.
REFERENCE_PRESET = "reference"  # The authors' procedure, exactly.
PRESET_NAMES = (*QUARTER_SHIFTS, DENSE_PRESET, REFERENCE_PRESET)
