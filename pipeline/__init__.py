"""From rows to answers: read, prepare, schedule, run the model, write."""
