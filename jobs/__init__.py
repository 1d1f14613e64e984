"""The command, the Python API and the tasks."""
