"""The records that pass between the host, its workers and the editor."""
