"""Pictures, videos and the report of a run."""
