"""Take an attention apart into its pieces, however it is spelled."""
