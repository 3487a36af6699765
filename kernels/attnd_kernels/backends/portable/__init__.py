"""Plain Triton: every feature, dtype and head size, on Ampere and later."""
