"""Times each feature, to show that none is a slow corner. A file for each section."""
