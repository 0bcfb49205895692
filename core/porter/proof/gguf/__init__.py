"""Prove a GGUF file: its weights, its logits in llama.cpp, and what it makes of text."""
