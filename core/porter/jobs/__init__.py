"""What the commands do, and the one delivery that they share."""
