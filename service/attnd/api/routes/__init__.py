"""The FastAPI routers outside /v2. To add a route, add a function to one of them."""
