"""The methods as scikit-learn regressors. They fit in the caller's process and share the service's prediction path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from deltamodels._typing import Float64Array
from deltamodels.errors import Diagnostic, emit_warning
from deltamodels.options import validate_options
from deltamodels.prediction.frames import explain_rows, predict_rows
from deltamodels.preprocessing.case_ids import build_case_ids
from deltamodels.tables.columns import Column, normalize_header
from deltamodels.tables.floats import widen_floats
from deltamodels.tables.loading import convert_frame_to_cells, convert_frame_to_table, warn_about_data_loss
from deltamodels.tables.options import COLUMN_LIMIT
from deltamodels.tables.table import Table
from deltamodels.training.dataset import TrainingSet
from deltamodels.training.options import FitOptions
from deltamodels.training.outlier_exclusion import exclude_cases, find_outliers
from deltamodels.training.pipeline import fit_and_evaluate
from deltamodels.training.splits import Split
from deltamodels.training.trainer import check_case_count, fit_method


@dataclass(kw_only=True, repr=False, eq=False)
class _Regressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    exclude_outliers: bool = True
    calibrate: bool = False
    random_state: int | np.random.RandomState | None = 0

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the network and store the rows of `X` as cases.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Training rows. Columns can hold numbers, categories or dates. NaN is a missing value.
        y : array-like of shape (n_samples,)
            Target values.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        X = self._validate_input(X, reset=True)
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        y = column_or_1d(check_array(widen_floats(y), ensure_2d=False, dtype=np.float64, input_name="y"), warn=True)
        check_consistent_length(X, y)

        method, options = self._get_method_name(), self._build_options()
        check_case_count(method, len(y), options)
        COLUMN_LIMIT.check(self.n_features_in_)  # Queries have the same limit, so a wider model would be unusable.
        table = convert_frame_to_table(X)
        warn_about_data_loss(table.notes)
        dataset = self._build_training_set(_append_target(table, y), options)
        if self.calibrate:
            result = fit_and_evaluate([method], dataset, options, Split()).fits[method]
        else:
            result = fit_method(method, dataset, options)
        self.options_ = result.options
        self.predictor_ = dataset.build_predictor({method: result.fitted})
        return self

    def predict(self, X: Any, **options: Any) -> Float64Array:
        """Predict the target for each row of `X`.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_queries, n_features)
            Queries. Columns are matched by name if both they and the training columns have names, else by position.
        **options : dict
            Options of a prediction request, such as `nte` or `where`.

        Returns
        -------
        y : ndarray of shape (n_queries,)
            Predicted values.
        """
        check_is_fitted(self)
        return predict_rows(self.predictor_, self._validate_input(X, reset=False), options)

    def explain(self, X: Any, **options: Any) -> list[dict[str, Any]]:
        """Predict the target for each row of `X`, and return the sources of each prediction.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_queries, n_features)
            Queries, as for `predict`.
        **options : dict
            Options of a prediction request, such as `nte`, `coverage` or `explain`.

        Returns
        -------
        predictions : list of dict
            The `value`, `interval`, `warnings` and `sources` of each query, as in the service's response.
        """
        check_is_fitted(self)
        return explain_rows(self.predictor_, self._validate_input(X, reset=False), options)

    def _build_training_set(self, table: Table, options: FitOptions) -> TrainingSet:
        ids = build_case_ids(table)
        dataset = TrainingSet(table, options.scaling, ids)
        outliers = find_outliers(dataset) if self.exclude_outliers else {}
        self.outliers_ = np.flatnonzero([case_id in outliers for case_id in ids])
        if outliers:
            message = (
                f"y is an outlier in {len(outliers):,} of the rows, such as index {self.outliers_[0]}. They are listed "
                "in outliers_ and excluded from the fit; correct them, or set exclude_outliers=False."
            )
            emit_warning(Diagnostic(message, code="target_outlier"))
        return exclude_cases(dataset, outliers)

    def _get_method_name(self) -> str:
        raise NotImplementedError

    def _build_options(self) -> FitOptions:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        parameters = self.get_params() | {"seed": int(seed)}
        fields = {name: parameters[name] for name in FitOptions.model_fields if parameters.get(name) is not None}
        return validate_options(FitOptions, fields)

    def _validate_input(self, X: Any, *, reset: bool) -> Any:
        has_names = hasattr(X, "columns") or (isinstance(X, list) and bool(X) and isinstance(X[0], Mapping))
        if not reset and has_names and hasattr(self, "feature_names_in_"):
            return X  # The query parser matches columns by name, in any order.
        if hasattr(X, "columns") or _contains_text_or_dates(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = validate_data(self, widen_floats(X), reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")
        if reset:
            return X
        return convert_frame_to_cells(X).rename_columns([column.name for column in self.predictor_.schema.columns[:-1]])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


@dataclass(kw_only=True, repr=False, eq=False)
class BaseNetworkRegressor(_Regressor):
    """The method `base`: a multilayer perceptron from the features to the target, which uses no cases.

    Parameters
    ----------
    hidden : sequence of int, default=(50, 30)
        Sizes of the hidden layers.
    epochs : int, default=None
        Passes over the training data. If None, it is selected on held-out rows.
    activation : {"relu", "tanh", "sigmoid", "elu", "silu"}, default="relu"
        Activation function of the hidden layers.
    loss : {"mse", "mae", "huber"}, default="mse"
        Training loss.
    scaling : dict of str to {"standard", "none"}, default=None
        Scaling by column name. By default, numbers are standardized and one-hot categories are not.
    exclude_outliers : bool, default=True
        Whether rows whose target is an outlier are excluded from the fit and the cases, with a warning.
    calibrate : bool, default=False
        Whether `explain` returns prediction intervals. This costs one more fit, or two if `X` has dates.
    random_state : int, RandomState instance or None, default=0
        Controls the held-out rows, the initial weights and the order of the batches.

    Attributes
    ----------
    options_ : FitOptions
        The options of the fit, including the values selected on held-out rows.
    outliers_ : ndarray of shape (n_outliers,)
        Indices of the excluded rows.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the features seen during `fit`. Defined only if `X` has string column names.
    """

    hidden: Sequence[int] = (50, 30)
    epochs: int | None = None
    activation: str = "relu"
    loss: str = "mse"
    scaling: Mapping[str, str] | None = None

    def _get_method_name(self) -> str:
        return "base"


@dataclass(kw_only=True, repr=False, eq=False)
class DifferenceRegressor(BaseNetworkRegressor):
    """Nearest-neighbor regression in which a network adapts each source's value from its difference to the query.

    Parameters
    ----------
    context : bool, default=True
        Whether the network also receives the query: the method `difference_context` if True, else `difference`.
    ntr : int, default=None
        Sources per case in training. If None, it is selected on held-out rows.
    nte : int, default=None
        Sources per query. If None, it is selected on held-out rows.
    hidden : sequence of int, default=(50, 30)
        Sizes of the hidden layers.
    epochs : int, default=None
        Passes over the training data. If None, it is selected on held-out rows.
    activation : {"relu", "tanh", "sigmoid", "elu", "silu"}, default="relu"
        Activation function of the hidden layers.
    loss : {"mse", "mae", "huber"}, default="mse"
        Training loss.
    scaling : dict of str to {"standard", "none"}, default=None
        Scaling by column name. By default, numbers are standardized and one-hot categories are not.
    exclude_outliers : bool, default=True
        Whether rows whose target is an outlier are excluded from the fit and the cases, with a warning.
    calibrate : bool, default=False
        Whether `explain` returns prediction intervals. This costs one more fit, or two if `X` has dates.
    random_state : int, RandomState instance or None, default=0
        Controls the held-out rows, the initial weights and the order of the batches.

    Attributes
    ----------
    options_ : FitOptions
        The options of the fit, including the values selected on held-out rows.
    outliers_ : ndarray of shape (n_outliers,)
        Indices of the excluded rows.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the features seen during `fit`. Defined only if `X` has string column names.
    """

    context: bool = True
    ntr: int | None = None
    nte: int | None = None

    def _get_method_name(self) -> str:
        return "difference_context" if self.context else "difference"


@dataclass(kw_only=True, repr=False, eq=False)
class TwinRegressor(_Regressor):
    """The method `twin`: a weighted mean of value + g(query) − g(source), for a learned g. It needs no tuning.

    Parameters
    ----------
    effort : float, default=1
        From 0.01 to 16. Higher values are more accurate, and training time is about proportional.
    nte : int, default=None
        Sources per query. If None, it is selected on held-out rows.
    epochs : int, default=None
        Passes over the training data. If set, it disables early stopping.
    exclude_outliers : bool, default=True
        Whether rows whose target is an outlier are excluded from the fit and the cases, with a warning.
    calibrate : bool, default=False
        Whether `explain` returns prediction intervals. This costs one more fit, or two if `X` has dates.
    random_state : int, RandomState instance or None, default=0
        Controls the held-out rows, the initial weights and the order of the batches.

    Attributes
    ----------
    options_ : FitOptions
        The options of the fit, including the values selected on held-out rows.
    outliers_ : ndarray of shape (n_outliers,)
        Indices of the excluded rows.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the features seen during `fit`. Defined only if `X` has string column names.
    """

    effort: float = 1
    nte: int | None = None
    epochs: int | None = None

    def _get_method_name(self) -> str:
        return "twin"


def _append_target(table: Table, y: Float64Array) -> Table:
    name = normalize_header([*table.cells.column_names, "y"])[-1]
    columns = (*table.columns, Column(name, "number", "target"))
    return replace(table, columns=columns, cells=table.cells.append_column(name, pa.array(y)))


def _contains_text_or_dates(X: Any) -> bool:
    cells = np.asarray(X, object) if isinstance(X, list | tuple) else X
    is_mixed = isinstance(cells, np.ndarray) and cells.ndim == 2 and cells.dtype.kind in "OU"
    return is_mixed and any(isinstance(cell, str | date) for cell in cells.flat)
