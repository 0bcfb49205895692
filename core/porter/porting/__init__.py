"""Ports and their proofs: formats, plans, runners and parity put together."""
