"""What other training libraries need, each in a module that imports its own library."""

from dither.integrations._trainers import TrainerWatch
