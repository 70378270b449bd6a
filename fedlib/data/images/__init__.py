"""Image files, in folders and in Parquet."""
