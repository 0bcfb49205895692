"""The Runner protocol, traces, and the worker with its typed proxy."""
