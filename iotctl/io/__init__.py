"""File discovery, format detection, decompression, the overwrite guard and atomic writes."""
