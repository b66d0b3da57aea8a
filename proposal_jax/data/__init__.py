"""Readers for images and annotated data sets."""
