# Each alert has a line in docs/troubleshooting.md. Test with: promtool test rules alerts.test.yaml
# One installation is one pair of `namespace` and `job` labels. Either may be absent.
groups:
  - name: dapr-keepalive
    rules:
      - alert: KeepaliveAbsent
        expr: absent(keepalive_ready)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No keepalive service is being scraped, so any worker may be deaf."

      - alert: KeepaliveShardMissing
        expr: |
          count by (namespace, job) (group by (namespace, job, shard) (keepalive_shards))
            != max by (namespace, job) (keepalive_shards)
          or
          min by (namespace, job) (keepalive_shards) != max by (namespace, job) (keepalive_shards)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "A shard has no pod, or the pods disagree on the number of shards."

      - alert: KeepaliveNoContact
        expr: keepalive_contact == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has no contact with its sidecar and placement."

      - alert: KeepaliveTypeParked
        expr: max by (namespace, job, actor_type) (keepalive_type_parked) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.actor_type }} is parked, so all its workers may be deaf."

      - alert: KeepaliveWorkersFailing
        expr: |
          max by (namespace, job, actor_type) (keepalive_workers{state="failing"}) > 0
          unless
          max by (namespace, job, actor_type) (keepalive_type_parked) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Workers of {{ $labels.actor_type }} fail their Touches and may be deaf."

      - alert: KeepaliveTouchesStale
        expr: keepalive_oldest_touch_age_seconds > 2 * keepalive_interval_seconds
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "A worker of {{ $labels.instance }} has had no successful Touch for two intervals."

      - alert: KeepaliveRosterStale
        expr: keepalive_roster_age_seconds > 2 * keepalive_interval_seconds
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has no recent roster, so it misses new workers."

      - alert: KeepaliveRosterErrors
        expr: increase(keepalive_roster_errors_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps failing to read its roster whole."

      - alert: KeepaliveNoWorkers
        expr: |
          max by (namespace, job) (keepalive_ready) == 1
          unless
          sum by (namespace, job) (keepalive_workers) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The roster is read, but gives no running worker."

      - alert: KeepaliveSweepOverrun
        expr: increase(keepalive_sweep_overruns_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A sweep of {{ $labels.instance }} has outlasted the interval."

      - alert: KeepaliveSignalDown
        expr: keepalive_signal_up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.signal }} signal of {{ $labels.instance }} is broken, so deaf gaps are longer."

      - alert: KeepaliveWorkersBehind
        expr: max by (namespace, job, actor_type) (keepalive_workers{state="behind"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Messages wait for over a minute at workers of {{ $labels.actor_type }}."

      - alert: KeepaliveMessagesFailed
        expr: max by (namespace, job, actor_type) (keepalive_messages_failed) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Workers of {{ $labels.actor_type }} keep failed messages."

      - alert: KeepaliveLongIncident
        expr: |
          increase(keepalive_deaf_seconds_count[15m])
            > ignoring (le) increase(keepalive_deaf_seconds_bucket{le="60.0"}[15m])
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} saw workers that were deaf for over a minute."

      # The next three read the kit's metrics, which the hosts serve.
      - alert: KeepaliveMessagesDropped
        expr: sum by (namespace, actor_type) (increase(keepalive_kit_messages_total{outcome="dropped"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "A router has moved messages for workers of {{ $labels.actor_type }} to the dead topic."

      - alert: KeepaliveHandlerErrors
        expr: |
          sum by (namespace, actor_type) (rate(keepalive_kit_messages_total{outcome=~"retried|failed"}[5m]))
            > 0.1 * sum by (namespace, actor_type) (rate(keepalive_kit_handler_seconds_count[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over a tenth of the attempts by handlers of {{ $labels.actor_type }} fail."

      - alert: KeepaliveMessagesDelayed
        expr: |
          sum by (namespace, actor_type) (rate(keepalive_kit_delay_seconds_bucket{le="15.0"}[5m]))
            < 0.9 * sum by (namespace, actor_type) (rate(keepalive_kit_delay_seconds_count[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over a tenth of the messages for {{ $labels.actor_type }} wait for more than 15 s."
