"""Curating entries, and the parity run: every entry to every target, against its stored reference."""
