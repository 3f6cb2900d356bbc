"""Finding data files, and reading each container (JSON, CSV, xlsx, Parquet) as rows."""
