"""A real Prometheus that scrapes the run, and answers the dashboard's and the alerts' queries."""

import json
import math
import urllib.parse

from tools.deploy.manifests import EXAMPLES
from tools.engines.process import HttpProcess, free_port, until

ALERTS = EXAMPLES / "kubernetes/alerts.yaml"


class Prometheus(HttpProcess):
    READY_PATH = "-/ready"

    def __init__(self, targets, folder):
        jobs = [{"job_name": "pdfsm", "static_configs": [{"targets": targets}]}]
        settings = {"global": {"scrape_interval": "2s", "evaluation_interval": "2s"}, "scrape_configs": jobs}
        (folder / "prometheus.yaml").write_text(json.dumps(settings | {"rule_files": [str(ALERTS)]}))
        port = free_port()
        options = f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/series"
        super().__init__(
            ["prometheus", *options, f"--web.listen-address=127.0.0.1:{port}"],
            port,
            folder / "prometheus.log",
            {},
        )

    def query(self, expression):
        """The series that have a number."""
        answer = json.loads(self.get(f"api/v1/query?{urllib.parse.urlencode({'query': expression})}"))
        return [each for each in answer["data"]["result"] if math.isfinite(float(each["value"][1]))]

    def check_dashboard(self, engine):
        """Returns how many queries there are. Each must show something."""
        panels = json.loads((EXAMPLES / "grafana.json").read_text())["panels"]
        queries = [(each["title"], target["expr"]) for each in panels for target in each["targets"]]
        for title, text in queries:
            for variable, value in ("${engine}", engine), ("$instance", ".*"), ("$__rate_interval", "10m"):
                text = text.replace(variable, value)
            until(lambda text=text: self.query(text), f"the panel {title!r} shows something: {text}", 30)
        return len(queries)

    def alerts(self):
        """Those that are pending or firing."""
        rules = [
            each
            for group in json.loads(self.get("api/v1/rules"))["data"]["groups"]
            for each in group["rules"]
        ]
        if broken := [each for each in rules if each["health"] != "ok"]:
            raise RuntimeError(f"these rules fail: {broken}")
        return {each["name"] for each in rules if each["alerts"]}
