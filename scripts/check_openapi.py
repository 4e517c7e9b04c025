"""Run Schemathesis to find server errors and responses that violate the OpenAPI document.

RUN_OPTIONS are passed to `schemathesis run`.
"""

import json
import os
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from scripts.example_server import MODEL_PATH, make_example_queries, start_example_server

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# With only generated path parameters, every request would get a 404.
CONFIG_TEMPLATE = """
parameters = {{ "path.name" = "cars", "path.version" = 1, "path.id" = "{study_id}", "path.case_id" = "{case_id}" }}
"""


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--schemathesis", "environment", type=Path, required=True, metavar="VENV")
@click.argument("run_options", nargs=-1, type=click.UNPROCESSED)
def main(environment: Path, run_options: tuple[str, ...]) -> None:
    with start_example_server(version_count=2) as server, TemporaryDirectory() as directory:
        client, query = server.client, make_example_queries(1)[0]
        spec = {"kind": "factorial", "table": "cars", "target": "price", "sample": 100, "methods": ["base"]}
        study = client.post("/v1/studies", json=spec | {"epochs": [1], "test_size": [0.3]}).raise_for_status().json()
        reply = client.post(f"{MODEL_PATH}/predict", json={"queries": [query]}).json()
        case_id = reply["predictions"][0]["sources"][0]["id"]
        Path(directory, "schemathesis.toml").write_text(CONFIG_TEMPLATE.format(study_id=study["id"], case_id=case_id))
        command = [
            *(str(environment.absolute() / "bin/schemathesis"), "run", f"{server.url}/openapi.json"),
            *("--checks", CHECKS, "--header", f"Authorization: {client.headers['Authorization']}"),
            *("--seed", "1", "--max-examples", "30", "--continue-on-failure", *run_options),
        ]
        hooks_path = str(Path(__file__).absolute().with_name("schemathesis_hooks.py"))
        variables = {"SCHEMATHESIS_HOOKS": hooks_path, "EXAMPLE_QUERY": json.dumps(query), "NO_PROXY": "127.0.0.1"}
        # DELETE operations run last, because they remove resources that the others need.
        exit_codes = [
            subprocess.call([*command, flag, "DELETE"], cwd=directory, env=os.environ | variables)
            for flag in ("--exclude-method", "--include-method")
        ]
        print(*(line for line in server.log.read_text().splitlines() if '"level":"error"' in line), sep="\n")
        request_counts = re.findall(r"^deltamodels_requests_total(.*)", client.get("/metrics").text, re.MULTILINE)
        print("Requests by route and status:", *sorted(request_counts), sep="\n")
    raise SystemExit(any(exit_codes))


if __name__ == "__main__":
    main()
