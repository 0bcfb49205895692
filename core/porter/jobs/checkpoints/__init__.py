"""Work on checkpoints as files, with no architecture: inspect, convert, diff."""
