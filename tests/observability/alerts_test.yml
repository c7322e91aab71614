# For `promtool test rules`, with Prometheus's default of one scrape a minute.
rule_files: [../../docs/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy service, whose doubts settle themselves, pages nobody
    interval: 1m
    input_series:
      - { series: 'tower_once_sweeps_total{result="ok"}', values: 0+1x60 }
      - { series: 'tower_once_oldest_doubt_age_seconds{namespace="once"}', values: 0 60 120 0x57 }
      - { series: 'tower_once_resolutions_total{result="failed"}', values: 0 1 2x58 }
      - { series: 'tower_once_decisions_total{decision="store-unavailable"}', values: 0 3x59 }
      - { series: tower_once_leases_lost_total, values: 0x60 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 60m, exp_samples: [] }

  - name: a crash that no client retries, seen by two instances in turn
    interval: 1m
    input_series:
      - { series: 'tower_once_sweeps_total{result="ok"}', values: 0+1x30 }
      - series: 'tower_once_oldest_doubt_age_seconds{namespace="once", instance="a"}'
        values: 0+60x16 0x5
      - series: 'tower_once_oldest_doubt_age_seconds{namespace="once", instance="b"}'
        values: 0x17 1080+60x4
    promql_expr_test:
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 15m, exp_samples: [] }
      - expr: 'count_over_time(ALERTS{alertstate="firing"}[5m30s])'
        eval_time: 21m
        exp_samples:
          - { labels: '{alertname="OnceDoubtIsOld", alertstate="firing", namespace="once"}', value: 6 }

  - name: everything else that can go wrong
    interval: 1m
    input_series:
      - { series: 'tower_once_resolutions_total{result="failed"}', values: 0+1x30 }
      - { series: 'tower_once_decisions_total{decision="bypass"}', values: 0+1x30 }
      - { series: tower_once_leases_lost_total, values: 0x24 1x5 }
    promql_expr_test:
      - expr: 'ALERTS{alertstate="firing"}'
        eval_time: 30m
        exp_samples:
          - { labels: 'ALERTS{alertname="OnceSweepHasStopped", alertstate="firing"}', value: 1 }
          - { labels: 'ALERTS{alertname="OnceReconcilerIsFailing", alertstate="firing"}', value: 1 }
          - { labels: 'ALERTS{alertname="OnceStoreIsFailing", alertstate="firing"}', value: 1 }
          - { labels: 'ALERTS{alertname="OnceLeasesAreLost", alertstate="firing"}', value: 1 }

  - name: a loss of records in Redis
    interval: 1m
    input_series:
      - { series: 'tower_once_sweeps_total{result="ok"}', values: 0+1x30 }
      - { series: tower_once_store_losses_total, values: 0x4 1x25 }
    promql_expr_test:
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 4m, exp_samples: [] }
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="OnceStoreMayHaveLostRecords"}', value: 1 }]
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [] }
