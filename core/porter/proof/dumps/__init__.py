"""Judge what another runtime dumped: pair its arrays with a model's values, and replay the steps between them."""
