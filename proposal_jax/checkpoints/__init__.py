"""Saved models, their migrations, and pretrained backbone weights."""
