"""The parity run: every zoo entry to every target, against its stored reference."""
