"""Check that tritonclient, kserve and MLflow receive exactly the values that the predict route returns.

Each client needs a separate virtual environment, because its requirements conflict with TensorFlow's.
"""

import json
import subprocess
from pathlib import Path

import click

from scripts.example_server import MODEL_PATH, make_example_queries, start_example_server


@click.command(help=__doc__)
@click.option("--tritonclient", type=Path, metavar="VENV")
@click.option("--kserve", type=Path, metavar="VENV")
@click.option("--mlflow", type=Path, metavar="VENV")
def main(**options: Path | None) -> None:
    if not (environments := {client_name: path for client_name, path in options.items() if path}):
        raise click.UsageError("Give the environment of at least one client.")
    queries, failed = make_example_queries(500), False
    with start_example_server() as server:
        response = server.client.post(f"{MODEL_PATH}/predict", json={"queries": queries}).raise_for_status()
        expected_values = [prediction["value"] for prediction in response.json()["predictions"]]
        headers = {"Authorization": server.client.headers["Authorization"]}
        request = json.dumps({"url": server.url, "headers": headers, "queries": queries})
        for client_name, environment in environments.items():
            command = (environment / "bin/python", Path(__file__).with_name("inference_clients.py"), client_name)
            values = json.loads(subprocess.check_output(command, input=request, text=True))
            equal_count = sum(actual == expected for actual, expected in zip(values, expected_values, strict=True))
            click.echo(f"{client_name}: {equal_count} of {len(queries)} values are bit-identical")
            failed |= equal_count < len(queries)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
