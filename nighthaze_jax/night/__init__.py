"""NightHaze: the augmentation of Eq. 1, self-prior learning and self-refinement."""
