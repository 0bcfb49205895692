"""Run two models side by side, pair their values, and hand those to the verdict."""
