"""The manual pages and shell completions, generated from the command tree."""
