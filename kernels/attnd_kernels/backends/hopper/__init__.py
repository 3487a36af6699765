"""A persistent, warp-specialised Gluon kernel for sm_90, in the manner of FlashAttention-3.

Start with `kernel.py`, which gives each warp its role, and `mainloop.py`, which draws the timeline.
"""
