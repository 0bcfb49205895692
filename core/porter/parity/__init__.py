"""References, comparison and diagnosis. numpy and the runner protocol only; no framework."""
