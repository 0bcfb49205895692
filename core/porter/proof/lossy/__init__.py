"""Judge a lossy model with its rounding taken out, and then measure what the rounding loses."""
