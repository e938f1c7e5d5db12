"""Buckets, padding and tracing, for a compiler that needs fixed shapes."""
