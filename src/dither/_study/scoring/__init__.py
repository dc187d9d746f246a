"""What the commands do with a model: fit, predict, score beside baselines, and judge."""

from dither._study.scoring._effects import Effect, partial_dependence
from dither._study.scoring._evaluation import Evaluation, evaluate_table
from dither._study.scoring._fitting import fitted, trial
from dither._study.scoring._prediction_table import PredictionTable, input_names, model_inputs
from dither._study.scoring._score_table import score_table
from dither._study.scoring._scores import UNSEEN, LabelForecast, NumberForecast
from dither._study.scoring._traces import traces
from dither._study.scoring._verdict import Verdict, judge, unchecked
