"""Reads input as a stream of rows. `source.open_input` is the way in."""
