"""The configs of timm and of transformers. All that porter reads from either is read here."""
