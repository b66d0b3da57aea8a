"""Pure array operations that the methods share."""
