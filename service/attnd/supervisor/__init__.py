"""The supervisor process: it starts and watches the others, and hands connections to the HTTP workers."""
