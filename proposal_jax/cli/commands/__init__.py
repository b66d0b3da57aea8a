"""One module per command, with `DESCRIPTIONS` by name, `add_arguments` and `run_command`."""
