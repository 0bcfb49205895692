"""A model as steps and tensors, which readers make and the translator writes as code."""
