"""The commands' cache of built models and traced programs, beside JAX's compilation cache."""
