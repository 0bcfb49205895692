"""One family of causes a module. Each names its cause only when an experiment confirms it."""
