"""Read and write checkpoint files. Nothing here imports a framework or runs code from a file."""
