"""HTTP below ASGI: all that knows of sockets or of uvicorn's internals."""
