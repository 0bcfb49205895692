"""`porter compare`: prove any two models against each other."""
