"""Training records from tasks."""
