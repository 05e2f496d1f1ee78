"""Data-set import: CSV parsing, schema and role inference, and data-set profiles."""
