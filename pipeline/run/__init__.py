"""Joins the other parts into a run, and keeps its folder."""
