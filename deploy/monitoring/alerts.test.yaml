# Each case shows a time at which its alert is quiet, and one at which it fires. Samples are a minute apart.
rule_files: [alerts.yaml]
tests:
  - name: no service reports
    interval: 1m
    input_series:
      - series: keepalive_ready{instance="a"}
        values: 1x9 stale
    alert_rule_test:
      - {alertname: KeepaliveAbsent, eval_time: 9m, exp_alerts: []}
      - alertname: KeepaliveAbsent
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No keepalive service is being scraped, so any worker may be deaf."

  - name: one of two shards goes, though the other has two replicas
    interval: 1m
    input_series:
      - series: keepalive_shards{instance="a",shard="0/2"}
        values: 2x30
      - series: keepalive_shards{instance="b",shard="0/2"}
        values: 2x30
      - series: keepalive_shards{instance="c",shard="1/2"}
        values: 2x9 stale
    alert_rule_test:
      - {alertname: KeepaliveShardMissing, eval_time: 9m, exp_alerts: []}
      - alertname: KeepaliveShardMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "A shard has no pod, or the pods disagree on the number of shards."

  - name: a pod is added with another count
    interval: 1m
    input_series:
      - series: keepalive_shards{instance="a",shard="0/2"}
        values: 2x30
      - series: keepalive_shards{instance="b",shard="1/2"}
        values: 2x30
      - series: keepalive_shards{instance="c",shard="2/3"}
        values: _x10 3x20
    alert_rule_test:
      - {alertname: KeepaliveShardMissing, eval_time: 9m, exp_alerts: []}
      - alertname: KeepaliveShardMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "A shard has no pod, or the pods disagree on the number of shards."

  - name: contact is lost briefly, then for good
    interval: 1m
    input_series:
      - series: keepalive_contact{instance="a"}
        values: 1 0 0 1 0x10
    alert_rule_test:
      - {alertname: KeepaliveNoContact, eval_time: 2m, exp_alerts: []}
      - alertname: KeepaliveNoContact
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a has no contact with its sidecar and placement."

  - name: two replicas give one alert for a parked type
    interval: 1m
    input_series:
      - series: keepalive_type_parked{instance="a",actor_type="Mail"}
        values: 0x4 1x10
      - series: keepalive_type_parked{instance="b",actor_type="Mail"}
        values: 0x4 1x10
    alert_rule_test:
      - {alertname: KeepaliveTypeParked, eval_time: 6m, exp_alerts: []}
      - alertname: KeepaliveTypeParked
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, actor_type: Mail}
            exp_annotations:
              summary: "Mail is parked, so all its workers may be deaf."

  - name: failing workers alert, unless their type is parked
    interval: 1m
    input_series:
      - series: keepalive_workers{instance="a",actor_type="Mail",state="failing"}
        values: 0x9 3x10
      - series: keepalive_workers{instance="a",actor_type="Mail",state="listening"}
        values: 7x20
      - series: keepalive_workers{instance="a",actor_type="Gone",state="failing"}
        values: 9x20
      - series: keepalive_type_parked{instance="a",actor_type="Gone"}
        values: 1x20
    alert_rule_test:
      - {alertname: KeepaliveWorkersFailing, eval_time: 14m, exp_alerts: []}
      - alertname: KeepaliveWorkersFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, actor_type: Mail}
            exp_annotations:
              summary: "Workers of Mail fail their Touches and may be deaf."

  - name: the oldest Touch passes two intervals
    interval: 1m
    input_series:
      - series: keepalive_oldest_touch_age_seconds{instance="a"}
        values: 0+60x30
      - series: keepalive_interval_seconds{instance="a"}
        values: 600x30
    alert_rule_test:
      - {alertname: KeepaliveTouchesStale, eval_time: 25m, exp_alerts: []}
      - alertname: KeepaliveTouchesStale
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "A worker of a has had no successful Touch for two intervals."

  - name: the roster ages past two intervals
    interval: 1m
    input_series:
      - series: keepalive_roster_age_seconds{instance="a"}
        values: 0+60x30
      - series: keepalive_interval_seconds{instance="a"}
        values: 600x30
    alert_rule_test:
      - {alertname: KeepaliveRosterStale, eval_time: 25m, exp_alerts: []}
      - alertname: KeepaliveRosterStale
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "a has no recent roster, so it misses new workers."

  - name: the roster has never been read
    interval: 1m
    input_series:
      - series: keepalive_roster_age_seconds{instance="a"}
        values: Inf Inf Inf Inf Inf Inf Inf
      - series: keepalive_interval_seconds{instance="a"}
        values: 600x6
    alert_rule_test:
      - {alertname: KeepaliveRosterStale, eval_time: 4m, exp_alerts: []}
      - alertname: KeepaliveRosterStale
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "a has no recent roster, so it misses new workers."

  - name: one load fails, and later all do
    interval: 1m
    input_series:
      - series: keepalive_roster_errors_total{instance="a"}
        values: 0 1x18 3+2x20
    alert_rule_test:
      - {alertname: KeepaliveRosterErrors, eval_time: 12m, exp_alerts: []}
      - alertname: KeepaliveRosterErrors
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a keeps failing to read its roster whole."

  - name: the last worker leaves the roster
    interval: 1m
    input_series:
      - series: keepalive_ready{instance="a"}
        values: 1x40
      - series: keepalive_workers{instance="a",actor_type="Mail",state="listening"}
        values: 7x19 stale
    alert_rule_test:
      - {alertname: KeepaliveNoWorkers, eval_time: 19m, exp_alerts: []}
      - alertname: KeepaliveNoWorkers
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The roster is read, but gives no running worker."

  - name: a sweep overruns
    interval: 1m
    input_series:
      - series: keepalive_sweep_overruns_total{instance="a"}
        values: 0x9 1x9
    alert_rule_test:
      - {alertname: KeepaliveSweepOverrun, eval_time: 9m, exp_alerts: []}
      - alertname: KeepaliveSweepOverrun
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "A sweep of a has outlasted the interval."

  - name: one of two signals breaks
    interval: 1m
    input_series:
      - series: keepalive_signal_up{instance="a",signal="notice"}
        values: 1 0x20
      - series: keepalive_signal_up{instance="a",signal="probe"}
        values: 1x21
    alert_rule_test:
      - {alertname: KeepaliveSignalDown, eval_time: 10m, exp_alerts: []}
      - alertname: KeepaliveSignalDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, signal: notice}
            exp_annotations:
              summary: "The notice signal of a is broken, so deaf gaps are longer."

  - name: workers fall behind
    interval: 1m
    input_series:
      - series: keepalive_workers{instance="a",actor_type="Orders",state="behind"}
        values: 0x9 3x20
    alert_rule_test:
      - {alertname: KeepaliveWorkersBehind, eval_time: 9m, exp_alerts: []}
      - alertname: KeepaliveWorkersBehind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, actor_type: Orders}
            exp_annotations:
              summary: "Messages wait for over a minute at workers of Orders."

  - name: messages fail
    interval: 1m
    input_series:
      - series: keepalive_messages_failed{instance="a",actor_type="Orders"}
        values: 0x9 3x20
    alert_rule_test:
      - {alertname: KeepaliveMessagesFailed, eval_time: 9m, exp_alerts: []}
      - alertname: KeepaliveMessagesFailed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, actor_type: Orders}
            exp_annotations:
              summary: "Workers of Orders keep failed messages."

  - name: a short incident, then a long one
    interval: 1m
    input_series:
      - series: keepalive_deaf_seconds_count{instance="a"}
        values: 0x2 1x6 2x20
      - series: keepalive_deaf_seconds_bucket{instance="a",le="60.0"}
        values: 0x2 1x27
    alert_rule_test:
      - {alertname: KeepaliveLongIncident, eval_time: 9m, exp_alerts: []}
      - alertname: KeepaliveLongIncident
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a saw workers that were deaf for over a minute."

  - name: a router drops messages
    interval: 1m
    input_series:
      - series: keepalive_kit_messages_total{instance="a",actor_type="Orders",outcome="dropped"}
        values: 0x19 5x20
    alert_rule_test:
      - {alertname: KeepaliveMessagesDropped, eval_time: 19m, exp_alerts: []}
      - alertname: KeepaliveMessagesDropped
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, actor_type: Orders}
            exp_annotations:
              summary: "A router has moved messages for workers of Orders to the dead topic."

  - name: few attempts fail, then many
    interval: 1m
    input_series:
      - series: keepalive_kit_messages_total{instance="a",actor_type="Orders",outcome="retried"}
        values: 0+5x19 145+50x20
      - series: keepalive_kit_handler_seconds_count{instance="a",actor_type="Orders"}
        values: 0+100x40
    alert_rule_test:
      - {alertname: KeepaliveHandlerErrors, eval_time: 19m, exp_alerts: []}
      - alertname: KeepaliveHandlerErrors
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, actor_type: Orders}
            exp_annotations:
              summary: "Over a tenth of the attempts by handlers of Orders fail."

  - name: few messages are late, then many
    interval: 1m
    input_series:
      - series: keepalive_kit_delay_seconds_bucket{instance="a",actor_type="Orders",le="15.0"}
        values: 0+95x19 1855+50x20
      - series: keepalive_kit_delay_seconds_count{instance="a",actor_type="Orders"}
        values: 0+100x40
    alert_rule_test:
      - {alertname: KeepaliveMessagesDelayed, eval_time: 19m, exp_alerts: []}
      - alertname: KeepaliveMessagesDelayed
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, actor_type: Orders}
            exp_annotations:
              summary: "Over a tenth of the messages for Orders wait for more than 15 s."
