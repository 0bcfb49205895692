"""What a model eats: images, tokens or plain arrays."""
