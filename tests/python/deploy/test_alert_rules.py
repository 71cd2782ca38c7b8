"""The shipped rules under promtool, on a healthy host that has one fault for a while."""

import itertools
import subprocess

import pytest
import tomllib
import yaml
from support.private_stack import REPOSITORY

pytestmark = pytest.mark.full

SHIPPED = REPOSITORY / "deploy/prometheus"
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load((SHIPPED / "stoker-alerts.yml").read_text())["groups"]
    for rule in group["rules"]
}
ONSET, HEALED, END = 10, 70, 140  # Minutes.

# Each is a daemon, a metric and its own labels. A counter's value is its growth in a second.
UP = "cache", "up", ""
AGENT_HEALTHY = "agent", "stoker_healthy", ""
CONFIG_VALID = "stager", "stoker_config_valid", ""
RESTART = "cache", "stoker_restart_needed", ""
DEVICE = "agent", "stoker_agent_device_healthy", 'device="cuda:1"'
TRAINER_RISK, NODE_RISK, CLUSTER_RISK = (
    ("stager", "stoker_stager_at_risk_seconds", f'loss="{loss}"')
    for loss in ("trainer", "node", "cluster")
)
FAILED_SAVES = "stager", "stoker_stager_saves_total", 'result="failed"'
SAVING = "stager", "stoker_stager_save_seconds_sum", ""
TRAINERS = "stager", "stoker_stager_trainers", ""
OUTAGES = "stager", "stoker_stager_storage_outages", ""
PEER_DOWN = "stager", "stoker_stager_peer_down", ""
FAILED_REPLICAS = "stager", "stoker_stager_replicas_total", 'result="failed"'
UNLOCKED = "stager", "stoker_stager_slot_bytes", 'locked="false"'
HITS, ERRORS = (("cache", "stoker_cache_lookups_total", f'result="{r}"') for r in ("hit", "error"))
CORRUPT = "cache", "stoker_cache_corrupt_entries_total", ""
REBUILDS = "cache", "stoker_cache_store_rebuilds_total", ""
TIER_DOWN = "cache", "stoker_cache_tier_down", 'tier="upstream"'
BACKLOG = "cache", "stoker_cache_tier_backlog", 'tier="upstream"'
TIER_HITS, TIER_ERRORS = (
    ("cache", "stoker_cache_tier_lookups_total", f'tier="upstream",result="{result}"')
    for result in ("hit", "error")
)
DROPPED = "cache", "stoker_cache_tier_writes_total", 'tier="upstream",result="dropped"'
WAITS_TO_30, WAITS_TO_100, WAITS = (
    ("compile", "stoker_compile_queue_wait_seconds_bucket", f'le="{bound}"')
    for bound in ("30", "100", "+Inf")
)
SANDBOXED = "compile", "stoker_compile_sandboxed", ""
JOB = 'job_id="1a2b",job_name="gpt2",user="ann"'
HUNG, STEP_AGE, GOODPUT = (
    ("cache", f"stoker_job_{name}", JOB) for name in ("hung", "step_age_seconds", "goodput_ratio")
)
JOB_FAILURES = "cache", "stoker_job_failures_total", f'{JOB},cause="out_of_memory"'
JOB_AGE = "cache", "stoker_job_spent_seconds", f'{JOB},part="training"'
JOB_SLOTS = "stager", "stoker_stager_job_slot_bytes", f'{JOB},held_for="trainer"'

HEALTHY = {
    HUNG: 0,
    STEP_AGE: 2,
    GOODPUT: 0.95,
    JOB_FAILURES: 0,
    JOB_AGE: 7200,
    JOB_SLOTS: 2**30,
    ("stager", "stoker_stager_memory_budget_bytes", ""): 2**32,
    **dict.fromkeys([UP, AGENT_HEALTHY, CONFIG_VALID, DEVICE, SANDBOXED], 1),
    **dict.fromkeys([FAILED_SAVES, OUTAGES, PEER_DOWN, FAILED_REPLICAS, UNLOCKED, ERRORS], 0),
    **dict.fromkeys([CORRUPT, REBUILDS, TIER_DOWN, TIER_ERRORS, DROPPED, RESTART], 0),
    **dict.fromkeys([WAITS_TO_30, WAITS_TO_100, WAITS, HITS, TIER_HITS], 3),
    TRAINER_RISK: 60,
    NODE_RISK: 120,
    CLUSTER_RISK: 600,
    SAVING: 0.25,
    TRAINERS: 8,
    BACKLOG: 20,
    ("stager", "stoker_stager_saves_total", 'result="durable"'): 1,
    ("stager", "stoker_stager_replicas_total", 'result="sent"'): 1,
    ("stager", "stoker_stager_slot_bytes", 'locked="true"'): 2**30,
    ("cache", "stoker_cache_tier_writes_total", 'tier="upstream",result="sent"'): 1,
}

# The one alert that each fault raises, and what its summary says.
FAULTS = [
    ("StokerDaemonDown", {UP: 0}, "stoker-cache on node7 does not answer"),
    ("StokerDaemonUnhealthy", {AGENT_HEALTHY: 0}, "stoker-agent on node7 cannot do its job"),
    ("StokerReloadFailed", {CONFIG_VALID: 0}, "stoker-stager on node7 kept its old config or keys"),
    ("StokerRestartNeeded", {RESTART: 1}, "stoker-cache on node7 has not applied its config"),
    ("StokerDeviceUnhealthy", {DEVICE: 0, AGENT_HEALTHY: 0}, "cuda:1 on node7 is lost"),
    (
        "StokerJobHangs",
        {HUNG: 1, STEP_AGE: 7200, GOODPUT: 0.5},
        "gpt2 of ann on node7 hangs, and will not be restarted",
    ),
    (
        "StokerJobIsNotAdvancing",
        {STEP_AGE: 7200},
        "gpt2 of ann on node7 has made no step for 2h 0m 0s",
    ),
    (
        "StokerJobKeepsFailing",
        {JOB_FAILURES: 0.005},
        "gpt2 of ann on node7 keeps failing: out_of_memory",
    ),
    (
        "StokerJobGoodputIsLow",
        {GOODPUT: 0.5},
        "gpt2 of ann on node7 trains for only 50% of its time",
    ),
    (
        "StokerJobFillsTheStager",
        {JOB_SLOTS: 2**32},
        "gpt2 of ann on node7 holds 100% of its stager's memory",
    ),
    (
        "StokerWorkAtRisk",
        {TRAINER_RISK: 7200, NODE_RISK: 7200, CLUSTER_RISK: 7200},
        "Losing node7 now would cost 2h 0m 0s of work",
    ),
    (
        "StokerStorageIsBehind",
        {CLUSTER_RISK: 7260},
        "Storage is 2h 0m 0s behind the saves on node7",
    ),
    ("StokerSavesFail", {FAILED_SAVES: 0.01}, "A save failed on node7"),
    ("StokerSavingIsSlow", {SAVING: 2}, "Ranks on node7 spend 25% of their time saving"),
    ("StokerObjectStoreIsAway", {OUTAGES: 1}, "Storage cannot take the steps of a job on node7"),
    (
        "StokerPeerDown",
        {PEER_DOWN: 1, FAILED_REPLICAS: 1},
        "The stager on node7 cannot use its peer",
    ),
    (
        "StokerReplicasFail",
        {FAILED_REPLICAS: 0.01},
        "Saves on node7 keep failing to reach its peer",
    ),
    ("StokerMemoryIsNotLocked", {UNLOCKED: 1}, "Checkpoints in memory on node7 can be swapped out"),
    ("StokerCacheLookupsFail", {ERRORS: 1}, "25% of cache lookups on node7 fail"),
    ("StokerCacheIsDamaged", {CORRUPT: 0.01}, "The cache on node7 dropped damaged data"),
    ("StokerCacheIsDamaged", {REBUILDS: 0.01}, "The cache on node7 dropped damaged data"),
    (
        "StokerCacheTierDown",
        {TIER_DOWN: 1, BACKLOG: 5000, TIER_ERRORS: 1},
        "The cache on node7 cannot use its upstream tier",
    ),
    (
        "StokerCacheTierLookupsFail",
        {TIER_ERRORS: 1},
        "25% of lookups from node7 in its upstream tier fail",
    ),
    (
        "StokerCacheTierIsBehind",
        {BACKLOG: 5000},
        "5000 new values on node7 wait for its upstream tier",
    ),
    (
        "StokerCacheWritesAreDropped",
        {DROPPED: 1},
        "New values on node7 do not reach its upstream tier",
    ),
    ("StokerBuildsWait", {WAITS_TO_30: 1}, "Builds on node7 wait over a minute for a worker"),
    ("StokerCompilersAreUnconfined", {SANDBOXED: 0}, "Compilers on node7 have no sandbox"),
]
FIRING = 'count by (alertname) (ALERTS{alertstate="firing"})'


def labels_of(daemon):
    return {"job": "stoker", "host": "node7", "daemon": daemon, "instance": f"node7:{daemon}"}


def history(fault, until=HEALED):
    for series, usual in HEALTHY.items():
        daemon, metric, own = series
        values = [fault.get(series, usual) if ONSET <= at < until else usual for at in range(END)]
        if metric.endswith(("_total", "_sum", "_bucket")):
            values = itertools.accumulate(60 * value for value in values)
        labels = "".join(f'{name}="{value}",' for name, value in labels_of(daemon).items())
        yield {"series": f"{metric}{{{labels}{own}}}", "values": " ".join(map(str, values))}


def expect(expression, minute, samples):
    samples = [{"labels": labels, "value": value} for labels, value in samples.items()]
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": samples}


def promtool(*arguments):
    run = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.fixture
def replay(tmp_path):
    def check(series, expectations, alerts=()):
        case = {
            "interval": "1m",
            "input_series": list(series),
            "promql_expr_test": expectations,
            "alert_rule_test": list(alerts),
        }
        files = [str(SHIPPED / f"stoker-{kind}.yml") for kind in ("records", "alerts")]
        (tmp_path / "case.yml").write_text(yaml.safe_dump({"rule_files": files, "tests": [case]}))
        promtool("test", "rules", tmp_path / "case.yml")

    return check


def test_the_scrape_config_and_the_rules_that_it_names_are_valid():
    report = promtool("check", "config", "--lint-fatal", SHIPPED / "prometheus.yml")
    assert f"SUCCESS: {len(ALERTS)} rules found" in report


def test_the_scrape_config_has_the_ports_of_the_systemd_config():
    (job,) = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())["scrape_configs"]
    scraped = {group["labels"]["daemon"]: group["targets"] for group in job["static_configs"]}
    text = (REPOSITORY / "deploy/systemd/stoker.toml").read_text()
    assert f"STOKER_STAGER_METRICS_ADDRESS={scraped.pop('stager')[0]}\n" in text
    for daemon in ("cache", "compile", "agent"):
        assert scraped[daemon] == [tomllib.loads(text)[daemon]["metrics_address"]]


def test_every_alert_has_a_fault_here():
    assert {alert for alert, _, _ in FAULTS} == set(ALERTS)


@pytest.mark.parametrize(("alert", "fault", "summary"), FAULTS, ids=[case[0] for case in FAULTS])
def test_a_fault_raises_its_alert_alone_until_it_heals(replay, alert, fault, summary):
    rule, during = ALERTS[alert], HEALED - 1
    daemon, _, own = next(iter(fault))
    labels = {**labels_of(daemon), **yaml.safe_load("{" + own.replace("=", ": ") + "}")}
    # What is summed for each host keeps fewer.
    kept = {
        "StokerJobFillsTheStager": {name: labels[name] for name in labels.keys() - {"held_for"}},
        "StokerWorkAtRisk": {"host": "node7", "loss": "node"},
        "StokerStorageIsBehind": {"host": "node7"},
        "StokerSavingIsSlow": {"host": "node7"},
        "StokerCacheLookupsFail": {"host": "node7"},
        "StokerBuildsWait": {"host": "node7"},
        "StokerCacheTierLookupsFail": {**labels_of("cache"), "tier": "upstream"},
    }
    notice = {
        "exp_labels": {**kept.get(alert, labels), **rule["labels"]},
        "exp_annotations": {**rule["annotations"], "summary": summary},
    }
    replay(
        history(fault),
        [
            expect(FIRING, ONSET - 1, {}),
            expect(FIRING, during, {f'{{alertname="{alert}"}}': 1}),
            expect(FIRING, END - 1, {}),
        ],
        [{"alertname": alert, "eval_time": f"{during}m", "exp_alerts": [notice]}],
    )


def test_a_minute_of_every_fault_that_loses_nothing_wakes_nobody(replay):
    lasting = {"StokerSavesFail", "StokerCacheIsDamaged"}
    for alert, fault, _ in FAULTS:
        if alert not in lasting:
            replay(history(fault, ONSET + 1), [expect(FIRING, at, {}) for at in range(ONSET, 50)])


@pytest.mark.parametrize(
    "state",
    [
        {NODE_RISK: 3500, CLUSTER_RISK: 3600, SAVING: 0.75, BACKLOG: 1000},
        {ERRORS: 0.15, TIER_ERRORS: 0.15, WAITS_TO_30: 2.75},
        dict.fromkeys([TRAINERS, SAVING, HITS, TIER_HITS, WAITS_TO_30, WAITS_TO_100, WAITS], 0),
        {GOODPUT: 0.1, JOB_AGE: 3000, STEP_AGE: 3000, JOB_FAILURES: 0.001},
    ],
    ids=["saves just in time", "builds just well enough", "idle", "a young job"],
)
def test_a_host_within_the_limits_is_quiet(replay, state):
    replay(history(state), [expect(FIRING, at, {}) for at in range(ONSET, END)])


def test_the_records_have_the_right_values(replay):
    more = {
        'stoker_compile_build_seconds_sum{host="node7"}': "0+120x9",
        'stoker_stager_at_risk_seconds{host="node7",loss="node",instance="another"}': "300+0x9",
        'stoker_stager_durable_seconds_bucket{host="node7",le="10"}': "0+0x9",
        'stoker_stager_durable_seconds_bucket{host="node7",le="30"}': "0+60x9",
        'stoker_stager_durable_seconds_bucket{host="node7",le="+Inf"}': "0+60x9",
    }
    values = {
        'host_loss:stoker_stager_at_risk_seconds:max{host="node7",loss="node"}': 300,
        'host:stoker_compile_build_seconds:rate5m{host="node7"}': 2,
        'host:stoker_stager_saving:ratio_rate5m{host="node7"}': 0.25 / 8,
        'host_result:stoker_cache_lookups:rate5m{host="node7",result="hit"}': 3,
        'host:stoker_compile_queue_wait_seconds:p95_5m{host="node7"}': 28.5,
        'host:stoker_stager_durable_seconds:p95_5m{host="node7"}': 29,
    }
    replay(
        [*history({}), *({"series": series, "values": text} for series, text in more.items())],
        [
            expect(f"count(abs({series} - {value}) < 1e-9)", 9, {"{}": 1})
            for series, value in values.items()
        ],
    )
