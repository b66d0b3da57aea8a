"""The model interface, its result types and its settings."""
