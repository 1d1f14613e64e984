"""Continuous batching of requests over a paged cache. `engine.Engine` is the way in."""
