"""A file for each method, with its equation."""

from dither._methods._adaptation import one_thread
from dither._methods._bayes_by_backprop import BayesByBackprop
from dither._methods._draw_store import DrawStore, default_max_draws
from dither._methods._exact_moves import BiasMove, Rescaling
from dither._methods._ivon import IVON
from dither._methods._map import MAP
from dither._methods._registry import METHODS, keywords_of, minibatch_methods
from dither._methods._sghmc import SGHMC
from dither._methods._sgld import SGLD
from dither._methods._tuned_langevin import TunedLangevin
from dither._methods._variational_adamw import VariationalAdamW
