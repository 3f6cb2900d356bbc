"""Finds data files, and reads each container (JSON, CSV, xlsx, Parquet) as rows."""
