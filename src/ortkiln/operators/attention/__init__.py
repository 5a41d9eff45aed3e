"""Attention operators and rotary embeddings. All softmax attention goes through `core.attend`."""
