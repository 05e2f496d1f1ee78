"""Loading and running exported models: the model file, calibration, drift and attribution."""
