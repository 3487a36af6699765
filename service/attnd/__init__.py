"""attnd: attention as a service."""
