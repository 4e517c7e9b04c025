"""Training sets and predictors from small frames, with networks that a test defines."""

import pandas as pd

from deltamodels.methods import METHODS
from deltamodels.prediction.adaptation import FittedMethod
from deltamodels.tables.loading import load_table
from deltamodels.tables.options import ReadOptions
from deltamodels.training.dataset import TrainingSet


def build_training_set(directory, frame, target="y", scaling=None, **read_options):
    pd.DataFrame(frame).to_csv(directory / "table.csv", index=False)
    return TrainingSet(load_table(directory / "table.csv", ReadOptions(**read_options), target), scaling)


def build_predictor(training_set, method, network, nte):
    return training_set.build_predictor({method: FittedMethod(METHODS[method], network, nte)})
