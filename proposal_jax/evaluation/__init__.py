"""Recall of proposals against annotated objects."""
