"""The wire formats, shared by server and client. It knows nothing of attention, and imports no torch."""
