"""Prometheus metrics. With several workers, each writes to its own file, and a scrape sums all files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from deltamodels.errors import DeltaModelsError
from deltamodels.jobs.queue import QUEUE_FILE, JobQueue
from deltamodels.registry.catalog import ModelCatalog
from deltamodels.storage.filesystem import Home
from deltamodels_api.metrics_directory import METRICS_DIRECTORY_VARIABLE

DURATION_METRIC = "deltamodels_request_seconds"
DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
MODEL_GAUGES = {
    "up": "0 if the live version cannot be loaded, otherwise 1.",
    "version": "The live version.",
    "revision": "The number of edits.",
    "cases": "The number of cases in the live version.",
}


class Metrics:
    """A Prometheus collector for request counts and for the state of the models of `home` in `model_catalog`."""

    def __init__(self, home: Home, model_catalog: ModelCatalog) -> None:
        self._home, self._model_catalog = home, model_catalog
        self._registry = CollectorRegistry()
        durations = Histogram(
            DURATION_METRIC,
            "Time until the response starts.",
            ["method", "route", "status"],
            buckets=DURATION_BUCKETS,
            registry=self._registry,
        )
        predictions = Counter(
            "deltamodels_predictions", "Queries and rows that were predicted.", ["model"], registry=self._registry
        )
        # labels() validates its arguments and takes a lock on every call.
        self.get_duration_histogram = cache(durations.labels)
        self.get_prediction_counter = cache(predictions.labels)

    def collect(self) -> Iterator[Metric]:
        """Yield all metric families."""
        is_multiprocess = METRICS_DIRECTORY_VARIABLE in os.environ
        collector = MultiProcessCollector(None) if is_multiprocess else self._registry  # type: ignore[no-untyped-call]
        requests = CounterMetricFamily("deltamodels_requests", "Requests, including rejected ones.")
        for family in collector.collect():
            # Only the in-process registry has creation times. Omit them so that the worker count changes no series.
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            for sample in family.samples:
                if sample.name == f"{DURATION_METRIC}_count":
                    requests.add_sample(f"{requests.name}_total", sample.labels, sample.value)
            yield family
        yield requests
        yield from self._collect_model_gauges()
        yield self._collect_job_gauge()

    def _collect_model_gauges(self) -> list[Metric]:
        gauges = {
            suffix: GaugeMetricFamily(f"deltamodels_model_{suffix}", description, labels=["model"])
            for suffix, description in MODEL_GAUGES.items()
        }
        descriptions, errors = self._model_catalog.describe_models()
        for model in descriptions:
            values = {"up": 1, "version": model.version, "revision": model.revision, "cases": model.cases}
            for suffix, value in values.items():
                gauges[suffix].add_metric([model.name], value)
        for name in errors:
            gauges["up"].add_metric([name], 0)
        return list(gauges.values())

    def _collect_job_gauge(self) -> Metric:
        gauge = GaugeMetricFamily("deltamodels_jobs", "Unfinished jobs.", labels=["state"])
        jobs_directory = self._home.jobs
        if (jobs_directory / QUEUE_FILE).exists():
            with suppress(DeltaModelsError, OSError), JobQueue(jobs_directory) as queue:
                gauge.add_metric(["queued"], len(queue.list_jobs("queued")))
                gauge.add_metric(["running"], len(queue.list_jobs("running")))
        return gauge
