"""The batch, live and spool pipelines that apply an exported model."""
