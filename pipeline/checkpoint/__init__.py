"""A model's files: its settings, tokenizer, chat template and weights."""
