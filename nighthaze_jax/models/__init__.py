"""Linen modules. Restoration models map RGB images [n, h, w, 3] in [0, 1] to the same shape."""
