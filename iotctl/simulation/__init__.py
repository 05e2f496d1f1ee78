"""Generate labelled traffic for randomized sites. Packets go to the flow meter and to files."""
