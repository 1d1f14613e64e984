"""Turns a row's text and images into tokens and pixels."""
