"""Hopper's kernel for heads wider than 256: latent attention (MLA), and head size 512."""
