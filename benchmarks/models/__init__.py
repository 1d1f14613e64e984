"""The models that are timed: their shapes, their GGUF files, and the work that they need."""
