"""Tree ensembles: fitting, and scoring with tensor operations."""
