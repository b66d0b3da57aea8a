"""The `proposal-jax` command."""
