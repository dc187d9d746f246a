"""Distributions over weights. A posterior has one for each chain."""

from dither._posterior._distributions._distribution import WeightDistribution, chain_from_tree
from dither._posterior._distributions._draws import Draws
from dither._posterior._distributions._families import Family
from dither._posterior._distributions._kronecker import Kronecker
from dither._posterior._distributions._mask import Mask, spread_all, take_all
from dither._posterior._distributions._masked import masked, with_fixed
from dither._posterior._distributions._mean_field import BATCH_NORM_POOL, MeanField
