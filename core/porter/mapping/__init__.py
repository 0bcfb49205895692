"""Rules to a plan to tensors. No I/O."""
