"""The proposal methods, as pure functions of one image."""
