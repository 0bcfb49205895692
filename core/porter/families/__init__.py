"""Kits that make a whole plugin from a short description."""
