"""A worker's channel to its host, and the limits under which it runs."""
