"""What the Triton back ends share: tables, the plan, the launcher and small `jit` functions."""
