"""One module for each command: parse the flags, call the API, print the result."""
