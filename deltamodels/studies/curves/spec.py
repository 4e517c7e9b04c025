"""The spec of a learning-curve study, and the built-in learners that it can name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from itertools import product
from math import prod
from numbers import Real
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator

from deltamodels.errors import quote_value
from deltamodels.methods import METHODS
from deltamodels.studies.spec import Factor, StudySpec, check_study_limit
from deltamodels.training.options import FitOptions

# The analysis is quadratic in the number of curves and cubic in the number of anchors.
MAX_CURVES = 200
MAX_ANCHORS = 64

# Each grid runs from the simplest model to the most flexible, because the first of tied values is chosen.
C_GRID = (0.01, 0.1, 1.0, 10.0, 100.0)
ALPHA_GRID = (100.0, 10.0, 1.0, 0.1, 0.01)
NEIGHBOR_GRID = (31, 15, 7, 3, 1)
LEAF_SIZE_GRID = (32, 16, 8, 4, 1)

Distribution = Literal["normal", "uniform"]
Task = Literal["classification", "regression"]


@dataclass(frozen=True)
class Preset:
    """A scikit-learn estimator with its fixed `parameters`, and the `grid` of values for its `tuned_parameter`."""

    class_path: str  # Relative to the `sklearn` package.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    tuned_parameter: str = ""
    grid: tuple[float, ...] = ()
    cost: float = 1.0  # CPU time relative to the linear SVM.

    def build_estimator(self) -> Any:
        """Return a new, unfitted estimator. scikit-learn is not imported before this call."""
        module_name, class_name = self.class_path.split(".")
        return getattr(import_module(f"sklearn.{module_name}"), class_name)(**self.parameters)


BUILTIN_LEARNERS: dict[str, dict[Task, Preset]] = {
    "linear_svm": {
        "classification": Preset("svm.LinearSVC", {"dual": False}, "C", C_GRID),
        "regression": Preset("svm.LinearSVR", {"dual": False, "loss": "squared_epsilon_insensitive"}, "C", C_GRID),
    },
    "rbf_svm": {
        "classification": Preset("svm.SVC", {}, "C", C_GRID[1:], cost=20),
        "regression": Preset("svm.SVR", {}, "C", C_GRID[1:4], cost=20),
    },
    "linear": {
        "classification": Preset("linear_model.LogisticRegression", {"max_iter": 1000}, "alpha", ALPHA_GRID, cost=5),
        "regression": Preset("linear_model.Ridge", {}, "alpha", ALPHA_GRID),
    },
    "knn": {
        "classification": Preset("neighbors.KNeighborsClassifier", {}, "n_neighbors", NEIGHBOR_GRID, cost=3),
        "regression": Preset("neighbors.KNeighborsRegressor", {}, "n_neighbors", NEIGHBOR_GRID, cost=3),
    },
    "decision_tree": {
        "classification": Preset("tree.DecisionTreeClassifier", {}, "min_samples_leaf", LEAF_SIZE_GRID, cost=2),
        "regression": Preset("tree.DecisionTreeRegressor", {}, "min_samples_leaf", LEAF_SIZE_GRID, cost=2),
    },
    "random_forest": {
        "classification": Preset("ensemble.RandomForestClassifier", cost=15),
        "regression": Preset("ensemble.RandomForestRegressor", cost=20),
    },
    # The default enables early stopping above 10,000 rows, which would cause a discontinuity in the curve.
    "gradient_boosting": {
        "classification": Preset("ensemble.HistGradientBoostingClassifier", {"early_stopping": False}, cost=20),
        "regression": Preset("ensemble.HistGradientBoostingRegressor", {"early_stopping": False}, cost=10),
    },
    "constant": {
        "classification": Preset("dummy.DummyClassifier", cost=0.2),
        "regression": Preset("dummy.DummyRegressor", cost=0.2),
    },
}
LEARNER_NAMES = (*BUILTIN_LEARNERS, *METHODS)


class Noise(BaseModel):
    """Adds level × the column's standard deviation × a random number of unit variance to every numeric feature."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    distribution: Factor[Distribution] = Field(("normal",), description="Normal, uniform or both.")
    levels: Factor[Annotated[float, Field(ge=0, le=1000)]] = Field(description="In standard deviations; 0 adds none.")
    test_rows: bool = Field(True, description="Whether noise is added to the test rows too.")


class Binning(BaseModel):
    """Replaces the values of numeric features by the index of their equal-width bin."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    bins: int = Field(10, ge=2, le=10_000, description="Bins per feature.")
    features: Factor[Annotated[int, Field(ge=0)]] = Field(description="The number of leading numeric features to bin.")


class Condition(NamedTuple):
    """The factor levels of one curve. `noise_distribution` is None if `noise` is 0; `components` is None for no PCA."""

    learner: str
    noise_distribution: Distribution | None
    noise: float
    binned_features: int
    components: int | None


class CurveSpec(StudySpec):
    """A learning-curve study, with one curve for each combination of learner, noise, binning and components."""

    allows_custom_learners: ClassVar[bool] = False

    kind: Literal["learning_curve"] = Field("learning_curve", description="The kind of study.")
    learners: Factor[str] = Field(("linear_svm",), description=f"Any of {', '.join(LEARNER_NAMES)}.")
    task: Task | None = Field(None, description="Default: classification if the target has labels or only two values.")
    two_classes: Literal["mean", "median"] | float | None = Field(
        None, description="The threshold at which a numeric target is split into two classes."
    )
    metric: Literal["rmse", "mse", "mae"] = Field("rmse", description="The error metric for regression.")
    folds: int = Field(5, ge=2, le=1000, description="Cross-validation folds per seed.")
    anchors: Factor[Annotated[int, Field(ge=2)]] | None = Field(
        None, description="Training sizes. Default: 16, 23, 32, 46, ... and the full fold."
    )
    noise: Noise | None = Field(None, description="Levels of feature noise.")
    binning: Binning | None = Field(None, description="Numbers of binned features.")
    components: Factor[Annotated[int, Field(ge=1)] | None] = Field(
        (None,), description="Numbers of principal components; null is no PCA."
    )
    tune: bool = Field(True, description="Whether the built-in scikit-learn learners are tuned at each anchor.")
    tuning_folds: int = Field(3, ge=2, le=20, description="Cross-validation folds for tuning.")
    network: FitOptions = Field(FitOptions(), description="Options of the methods. Its seed is added to the study's.")
    wanted_error: Factor[Annotated[float, Field(ge=0)]] | None = Field(
        None, description="Errors to forecast the required row count for. Default: 90% of each curve's last error."
    )

    @field_validator("learners")
    @classmethod
    def _check_learner_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in LEARNER_NAMES and not cls.allows_custom_learners:
                raise ValueError(f"unknown learner {quote_value(name)}; choose from {', '.join(LEARNER_NAMES)}")
        return names

    @field_validator("two_classes", mode="before")
    @classmethod
    def _check_threshold(cls, value: Any) -> Any:
        """Reject booleans, which pydantic would coerce to numbers."""
        if isinstance(value, bool) or not (isinstance(value, Real) or value in (None, "mean", "median")):
            raise ValueError('expected "mean", "median" or a numeric threshold')
        return value

    @field_validator("anchors")
    @classmethod
    def _sort_anchors(cls, anchors: tuple[int, ...] | None) -> tuple[int, ...] | None:
        check_study_limit(len(anchors or ()), MAX_ANCHORS, "anchors")
        return tuple(sorted(anchors)) if anchors else None

    def get_factors(self) -> dict[str, tuple[Any, ...]]:
        """Return the levels of the four factors. A noise level is (distribution, level), and (None, 0) occurs once."""
        pairs = product(self.noise.distribution, self.noise.levels) if self.noise else [(None, 0.0)]
        noise = tuple(dict.fromkeys((distribution if level else None, level) for distribution, level in pairs))
        binning = self.binning.features if self.binning else (0,)
        return {"learner": self.learners, "noise": noise, "binning": binning, "components": self.components}

    @property
    def varied_factors(self) -> list[str]:
        """The keys of `get_factors()` that have more than one level."""
        return [factor for factor, levels in self.get_factors().items() if len(levels) > 1]

    def list_conditions(self) -> list[Condition]:
        """Return the condition of each curve. Noise varies slowest, so curves that share a dataset are adjacent."""
        factors = self.get_factors()
        levels = product(factors["noise"], self.learners, factors["binning"], self.components)
        return [Condition._make((learner, *noise, *preprocessing)) for noise, learner, *preprocessing in levels]

    def size(self) -> tuple[int, int]:
        """Return lower bounds of (unit count, cell count). The anchors and their batching depend on the table."""
        curve_count = prod(map(len, self.get_factors().values()))
        check_study_limit(curve_count, MAX_CURVES, "curves")
        unit_count = curve_count * len(self.seeds) * self.folds
        return unit_count, unit_count * (len(self.anchors) if self.anchors else 1)
