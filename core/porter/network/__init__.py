"""A model as typed steps and tensors, in no framework's terms. Readers make it, and `translate` writes it as code."""
