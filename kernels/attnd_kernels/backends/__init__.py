"""The back ends: `hopper`, `portable` and `decode` on a GPU, which share `gpu`; and `cpu`."""
