"""The Parquet contract: reading, writing, column roles and the recipe."""
