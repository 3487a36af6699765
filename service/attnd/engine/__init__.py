"""The engine process: it owns the device and the caches. Start at `loop`.

The `.pyi` files here are only old import paths: see `attnd.compat`.
"""
