"""An estimator's network, and how it is trained."""

from dither._estimators._network._training import describe_network, make_network, train
