"""dither beside tuned AdamW and its usual extensions, on six tasks. See `__main__.py`."""
