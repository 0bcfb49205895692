"""Split an attention layer into its queries, keys, values and scores, however it is implemented."""
