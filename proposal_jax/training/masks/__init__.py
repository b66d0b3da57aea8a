"""Trains the mask head."""
