groups:
  - name: stoker-daemons
    rules:
      - alert: StokerDaemonDown
        expr: up{job="stoker"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: stoker-{{ $labels.daemon }} on {{ $labels.host }} does not answer
          description: Run `stoker status` there. If it is healthy, check its metrics_address.

      - alert: StokerDaemonUnhealthy
        expr: stoker_healthy == 0 unless on (instance) stoker_agent_device_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: stoker-{{ $labels.daemon }} on {{ $labels.host }} cannot do its job
          description: Its /-/healthy gives the reason, as does `stoker status` there.

      - alert: StokerReloadFailed
        expr: stoker_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: stoker-{{ $labels.daemon }} on {{ $labels.host }} kept its old config or keys
          description: Its log names the mistake. Correct it and reload, or its next start may fail.

      - alert: StokerRestartNeeded
        expr: stoker_restart_needed == 1
        for: 5m
        labels: {severity: info}
        annotations:
          summary: stoker-{{ $labels.daemon }} on {{ $labels.host }} has not applied its config
          description: Restart it. `stoker status` there names the keys that it reads only at start.

      - alert: StokerDeviceUnhealthy
        expr: stoker_agent_device_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.host }} is lost"
          description: Run `stoker devices` there for the driver's error.

  - name: stoker-jobs
    rules:
      - alert: StokerJobHangs
        expr: stoker_job_hung == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} of {{ $labels.user }} on {{ $labels.host }} hangs, and will not be restarted"
          description: Its output says why, and has each rank's stack. Stop it, and run it again.

      - alert: StokerJobIsNotAdvancing
        expr: stoker_job_step_age_seconds > 3600 unless stoker_job_hung == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} of {{ $labels.user }} on {{ $labels.host }} has made no step for {{ $value | humanizeDuration }}"
          description: It may be evaluating, or in an endless loop. See `stoker jobs show` there.

      # The second line ends the alert when the job ends.
      - alert: StokerJobKeepsFailing
        expr: |
          increase(stoker_job_failures_total[30m]) >= 3
          and stoker_job_failures_total
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} of {{ $labels.user }} on {{ $labels.host }} keeps failing: {{ $labels.cause }}"
          description: Run `stoker jobs show` there for each failure's rank and cost.

      # A young job has spent most of its time on starting.
      - alert: StokerJobGoodputIsLow
        expr: |
          stoker_job_goodput_ratio < 0.8
          and sum without (part) (stoker_job_spent_seconds) > 3600
          unless stoker_job_hung == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} of {{ $labels.user }} on {{ $labels.host }} trains for only {{ $value | humanizePercentage }} of its time"
          description: Run `stoker jobs show` there to see where the rest went.

      - alert: StokerJobFillsTheStager
        expr: |
          sum without (held_for) (stoker_stager_job_slot_bytes)
          / on (instance) group_left stoker_stager_memory_budget_bytes > 0.9
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.job_name }} of {{ $labels.user }} on {{ $labels.host }} holds {{ $value | humanizePercentage }} of its stager's memory"
          description: That user's other jobs may have to save straight to storage. Raise stager.memory_budget.

  - name: stoker-checkpoints
    rules:
      - alert: StokerWorkAtRisk
        expr: host_loss:stoker_stager_at_risk_seconds:max{loss="node"} > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Losing {{ $labels.host }} now would cost {{ $value | humanizeDuration }} of work
          description: A job there is hung or saves too seldom, or its saves do not leave the host.

      - alert: StokerStorageIsBehind
        expr: |
          host_loss:stoker_stager_at_risk_seconds:max{loss="cluster"}
          - ignoring (loss) host_loss:stoker_stager_at_risk_seconds:max{loss="trainer"} > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Storage is {{ $value | humanizeDuration }} behind the saves on {{ $labels.host }}
          description: Steps are saved to memory but not committed. See the stager's log.

      - alert: StokerSavesFail
        expr: increase(stoker_stager_saves_total{result="failed"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A save failed on {{ $labels.host }}
          description: The job's next save or close raises the error. See the stager's log.

      - alert: StokerSavingIsSlow
        expr: host:stoker_stager_saving:ratio_rate5m > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Ranks on {{ $labels.host }} spend {{ $value | humanizePercentage }} of their time saving
          description: Save less often. If saves wait for slots, storage is the limit.

      - alert: StokerObjectStoreIsAway
        expr: stoker_stager_storage_outages > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Storage cannot take the steps of a job on {{ $labels.host }}
          description: It trains on, with its checkpoints in memory only. See the stager's log.

      - alert: StokerPeerDown
        expr: stoker_stager_peer_down == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The stager on {{ $labels.host }} cannot use its peer
          description: A replacement node would restore from storage. See the stager's log.

      - alert: StokerReplicasFail
        expr: |
          rate(stoker_stager_replicas_total{result="failed"}[10m]) > 0
          unless on (instance) stoker_stager_peer_down == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Saves on {{ $labels.host }} keep failing to reach its peer
          description: The peer answers, but may be out of memory_budget. See the stager's log.

      - alert: StokerMemoryIsNotLocked
        expr: stoker_stager_slot_bytes{locked="false"} > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Checkpoints in memory on {{ $labels.host }} can be swapped out
          description: Run `stoker doctor` there, as the stager's user.

  - name: stoker-builds
    rules:
      - alert: StokerCacheLookupsFail
        expr: |
          host_result:stoker_cache_lookups:rate5m{result="error"}
          / ignoring (result) sum by (host) (host_result:stoker_cache_lookups:rate5m) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of cache lookups on {{ $labels.host }} fail"
          description: Jobs build for themselves meanwhile. See the cache's log.

      - alert: StokerCacheIsDamaged
        expr: |
          increase(stoker_cache_corrupt_entries_total[1h]) > 0
          or increase(stoker_cache_store_rebuilds_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The cache on {{ $labels.host }} dropped damaged data
          description: Check its disk, and run `stoker cache verify` there.

      - alert: StokerCacheTierDown
        expr: stoker_cache_tier_down == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The cache on {{ $labels.host }} cannot use its {{ $labels.tier }} tier
          description: It serves what it holds, and misses the rest. See the cache's log.

      - alert: StokerCacheTierLookupsFail
        expr: |
          sum without (result) (rate(stoker_cache_tier_lookups_total{result="error"}[5m]))
          / sum without (result) (rate(stoker_cache_tier_lookups_total[5m])) > 0.05
          unless stoker_cache_tier_down == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of lookups from {{ $labels.host }} in its {{ $labels.tier }} tier fail"
          description: The tier is slow, or refuses this key's reads. See the cache's log.

      - alert: StokerCacheTierIsBehind
        expr: stoker_cache_tier_backlog > 1000 unless stoker_cache_tier_down == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} new values on {{ $labels.host }} wait for its {{ $labels.tier }} tier"
          description: Other hosts build them again meanwhile. The tier, or the way to it, is slow.

      - alert: StokerCacheWritesAreDropped
        expr: rate(stoker_cache_tier_writes_total{result="dropped"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: New values on {{ $labels.host }} do not reach its {{ $labels.tier }} tier
          description: Other hosts will build them again. The tier is slow, or refuses this key's writes.

      - alert: StokerBuildsWait
        expr: host:stoker_compile_queue_wait_seconds:p95_5m > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Builds on {{ $labels.host }} wait over a minute for a worker
          description: Raise compile.workers, or join other hosts to this pool.

      - alert: StokerCompilersAreUnconfined
        expr: stoker_compile_sandboxed == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Compilers on {{ $labels.host }} have no sandbox
          description: Run `stoker doctor` there.
