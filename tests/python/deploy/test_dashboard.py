"""The dashboard's queries and the rules, put to a real Prometheus that scrapes a real job."""

import json
import math
import os
import re
import signal
import socket
import time
from types import SimpleNamespace

import pytest
from support.hosts.prometheus_server import scraping
from support.monitored_job import build_command, driver_double, running_job
from support.private_stack import REPOSITORY, PrivateStack, eventually
from support.waiting_job import choose_metrics_addresses, tell, waiting_job

pytestmark = pytest.mark.full

DASHBOARD = json.loads((REPOSITORY / "deploy/grafana/stoker.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}
RISK = "Work that a crash would lose now"
TIME = "Time spent compiling and saving"
HEALTH = "Unhealthy devices and daemons"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with PrivateStack(folder / "home") as stack:
        choose_metrics_addresses(stack)
        stack.cli("up", env=driver_double(folder))
        stack.cli("devices")
        with (
            scraping(stack, folder / "prometheus") as server,
            running_job(stack, folder) as order,
            waiting_job(stack, "--restarts=1") as restarted,
        ):
            tell(restarted, 3)
            building = order("compile_graph") + order("launch")
            order("launch")
            saving = sum(order("save") for _ in range(3))
            order("commit")
            order("step")
            yield SimpleNamespace(
                stack=stack,
                folder=folder,
                server=server,
                order=order,
                building=building,
                saving=saving,
            )


def answer(site, target, host=".+", period="6h"):
    """Fills in the variables as Grafana does."""
    query = target["expr"].replace("$host", host).replace("$__rate_interval", "1m")
    return site.server.series(query.replace("$__range", period))


def shown(site, title, **choices):
    """A stat panel's numbers, by their names."""
    return {
        target["legendFormat"]: value
        for target in PANELS[title]["targets"]
        for _, value in answer(site, target, **choices)
    }


def shown_once(site, title, condition):
    return eventually(lambda: condition(numbers := shown(site, title)) and numbers)


def raised(site):
    """Pending or firing. Whether memory is locked is up to the host that runs the test."""
    alerts = site.server.series('ALERTS{alertname!="StokerMemoryIsNotLocked"}')
    return sorted((labels["alertname"], labels.get("device")) for labels, _ in alerts)


def test_the_top_row_answers_the_three_questions():
    top = [panel for panel in DASHBOARD["panels"] if panel["gridPos"]["y"] == 0]
    assert [panel["title"] for panel in top] == [RISK, TIME, HEALTH]


def test_the_time_spent_is_what_the_daemons_and_the_job_measured(site):
    exact = {
        "compiling": site.stack.metrics("compile")["stoker_compile_build_seconds_sum"],
        "saving": site.stack.metrics("stager")["stoker_stager_save_seconds_sum"],
        "spared by the cache": site.stack.metrics("cache")["stoker_cache_saved_seconds_total"],
    }
    workers = site.stack.metrics("compile")["stoker_compile_workers_limit"]
    assert 0 < exact["spared by the cache"] <= exact["compiling"] <= site.building * workers
    assert 0 < exact["saving"] <= site.saving
    # Prometheus extrapolates by up to a scrape.
    shown_once(site, TIME, lambda numbers: numbers == pytest.approx(exact, rel=0.05))
    eventually(lambda: shown(site, TIME, period="2s") == dict.fromkeys(exact, 0))


@pytest.mark.parametrize("title", PANELS)
def test_every_query_returns_data_for_this_host_and_none_for_another(site, title):
    for target in PANELS[title]["targets"]:
        found = eventually(lambda target=target: answer(site, target, r"127\\.0\\.0\\.1"))
        for labels, value in found:
            assert math.isfinite(value)
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(labels)
        assert not answer(site, target, "elsewhere")


def test_the_host_menu_lists_this_host(site):
    (menu,) = (entry for entry in DASHBOARD["templating"]["list"] if entry["name"] == "host")
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", menu["query"]).groups()
    assert site.server.ask(f"label/{label}/values", **{"match[]": selector}) == ["127.0.0.1"]


def test_the_rules_read_only_series_that_exist(site):
    rules = [rule for group in site.server.ask("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    for rule in rules:
        selectors = re.findall(r"(?:[\w:]*stoker_[\w:]+|\bup)(?:{.*?})?", rule["query"])
        assert selectors, rule["query"]
        for selector in selectors:
            assert site.server.series(selector), f"{rule['name']} reads {selector}"


def test_work_at_risk_grows_and_falls_at_a_save_and_at_its_commit(site):
    before_commit = time.time()
    site.order("save")
    site.order("commit")
    after_commit = time.time()

    def since(moment):
        return time.time() - moment

    def all_within(moment):
        return lambda risk: max(risk.values()) <= since(moment)

    shown_once(site, RISK, all_within(before_commit))
    risk = shown_once(site, RISK, lambda risk: min(risk.values()) > 3)
    assert all_within(before_commit)(risk)

    before_save = time.time()
    site.order("save")
    after_save = time.time()
    risk = shown_once(
        site, RISK, lambda risk: risk["trainer"] <= since(before_save) and risk["node"] > 3
    )
    assert risk["cluster"] > 3
    gap = site.server.series(
        'stoker_stager_at_risk_seconds{loss="node"}'
        ' - ignoring (loss) stoker_stager_at_risk_seconds{loss="trainer"}'
    )[0][1]
    assert before_save - after_commit <= gap <= after_save - before_commit

    site.order("commit")
    shown_once(site, RISK, all_within(before_save))


def test_lost_devices_are_counted_and_raise_their_alert_until_they_return(site):
    well = {"devices": 0, "daemons down": 0, "daemons unhealthy": 0}
    eventually(lambda: shown(site, HEALTH) == well)
    (site.folder / "lost").touch()
    eventually(lambda: shown(site, HEALTH) == {**well, "devices": 2, "daemons unhealthy": 1})
    eventually(lambda: raised(site) == [("StokerDeviceUnhealthy", f"cuda:{n}") for n in (0, 1)])
    (site.folder / "lost").unlink()
    eventually(lambda: shown(site, HEALTH) == well and not raised(site))


def test_a_bad_reload_and_a_dead_daemon_raise_their_alerts(site):
    site.stack.configure('[cache]\nsize_cap = "lots"\n')
    os.kill(site.stack.pid("cache"), signal.SIGHUP)
    site.stack.kill("compile")
    eventually(lambda: raised(site) == [("StokerDaemonDown", None), ("StokerReloadFailed", None)])
    eventually(lambda: shown(site, HEALTH)["daemons down"] == 1)


def test_a_peer_and_an_upstream_that_are_away_show_everywhere(stack, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        away = f"{stack.cli('keys', 'show').stdout.strip()}@127.0.0.1:{deaf.getsockname()[1]}"
        stack.configure(f"[cache]\nupstream = '{away}'\n[stager]\npeer = '{away}'\n")
        stack.cli("up")
        stack.run(*build_command(tmp_path))
        with scraping(stack, tmp_path / "prometheus") as server:
            site = SimpleNamespace(server=server)
            alerts = [("StokerCacheTierDown", None), ("StokerPeerDown", None)]
            eventually(lambda: raised(site) == alerts)
            links = PANELS["Links that are down"]["targets"]
            assert [sum(n for _, n in answer(site, link)) for link in links] == [1, 1, 0]
        screen = stack.cli("top").stdout
        stack.cli("down")
    assert "stager   healthy, but its peer cannot be used, and its log says why\n" in screen
    assert "cache    healthy, but its upstream cannot be used, and its log says why\n" in screen
