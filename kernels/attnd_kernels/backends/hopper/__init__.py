"""Gluon for sm_90: a persistent kernel whose warps either load tiles or compute on them."""
