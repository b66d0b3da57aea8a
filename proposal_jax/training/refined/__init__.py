"""Trains the FPN and the box head of `refined`."""
