"""The `porter` command. Each command imports what it needs only once it runs."""

from porter.cli.app import main

__all__ = ["main"]
