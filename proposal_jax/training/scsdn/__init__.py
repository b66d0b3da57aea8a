"""Trains the contour and symmetry branches."""
