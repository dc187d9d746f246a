"""Fits a head on features that its frozen backbone gave once."""

from dither._training._frozen_backbone._head import separate
from dither._training._frozen_backbone._rotation import Rotation
