"""The engine process, and the HTTP process's side of it. Only `loop`, `runner` and `devices` import torch."""
