"""The one proof: oracles, probes, and the verdict. It imports no framework."""
