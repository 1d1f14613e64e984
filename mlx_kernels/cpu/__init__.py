"""Tuned CPU kernels, compiled by Numba. `backend.py` is the way in.

One rule holds throughout: a token's result depends on that token's inputs alone. Every sum runs in
an order fixed by the model's sizes and by absolute key positions, whatever else is in the batch and
whichever thread does the work.
"""
