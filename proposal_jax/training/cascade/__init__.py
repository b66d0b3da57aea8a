"""Trains the cascade's two stages."""
