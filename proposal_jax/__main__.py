"""`python -m proposal_jax` is the `proposal-jax` command."""

from proposal_jax.cli.main import main

if __name__ == "__main__":
    main()
