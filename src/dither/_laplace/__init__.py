"""`dither.laplace`: a posterior from a trained model, in one pass over the data."""

from dither._laplace._laplace import laplace
