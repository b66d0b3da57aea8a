"""Similarity Adaptive Search: superpixels, merged into hierarchies of regions."""
