"""The optimizers and their tuning. Private; the classes are exported by `dither`."""
