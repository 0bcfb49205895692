"""Files to checkpoints and back. Nothing here imports a framework or runs code from a file."""
