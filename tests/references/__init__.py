"""What transformers answers, stored so that the tests need no torch. `make.py` writes it."""
