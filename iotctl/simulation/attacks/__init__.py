"""Attack scenarios, in one module for each class."""
