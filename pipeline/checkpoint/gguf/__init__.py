"""GGUF files, presented in the settings and names that transformers has. See `model.py`."""
