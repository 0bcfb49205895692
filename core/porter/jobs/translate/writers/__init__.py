"""porter's own translators: the code for each of a network's operators."""
