"""`porter port`, `verify` and `record`, and `porter.load_into`."""
