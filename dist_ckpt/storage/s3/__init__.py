"""The store for S3."""
