"""Turn a plugin's rules into a plan, and the plan into tensors. Nothing here does I/O."""
