"""The report model, its file formats, and `--require` conditions."""
