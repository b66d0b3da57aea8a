"""Flax modules: layers, backbones, and the contour and symmetry network."""
