"""A real Prometheus on loopback, with the shipped config but for its ports and intervals."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.error
import urllib.parse

import yaml

from support.private_stack import REPOSITORY, eventually, http_get


class Prometheus:
    def __init__(self, address):
        self.address = address

    def ask(self, path, **parameters):
        query = urllib.parse.urlencode(parameters)
        return json.loads(http_get(f"http://{self.address}/api/v1/{path}?{query}"))["data"]

    def series(self, expression):
        """Evaluates the expression, and returns the labels and the value of each series."""
        found = self.ask("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def is_scraping(self):
        with contextlib.suppress(urllib.error.HTTPError):
            return self.series("sum(up) == 4")


@contextlib.contextmanager
def scraping(stack, folder):
    shutil.copytree(REPOSITORY / "deploy/prometheus", folder)
    file, log = folder / "prometheus.yml", folder / "log"
    config = yaml.safe_load(file.read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    daemons = stack.status()
    for group in config["scrape_configs"][0]["static_configs"]:
        url = daemons[group["labels"]["daemon"]]["metrics_url"]
        group["targets"] = [urllib.parse.urlsplit(url).netloc]
    file.write_text(yaml.safe_dump(config))
    flags = [f"--config.file={file}", f"--storage.tsdb.path={folder / 'data'}"]
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["prometheus", *flags, "--web.listen-address=127.0.0.1:0"], stderr=output
        ) as server,
    ):
        try:
            bound = eventually(
                lambda: re.search(r'"Listening on" address=(\S+)\s', log.read_text())
            )
            prometheus = Prometheus(bound[1])
            eventually(prometheus.is_scraping)
            yield prometheus
        finally:
            server.terminate()
