# Prometheus rules for tower-once. The first three need `sweep_every` to be running.
groups:
  - name: tower-once
    rules:
      - alert: OnceDoubtIsOld
        # Instances take turns to sweep, so look at all of them over several turns.
        expr: max by (namespace) (max_over_time(tower_once_oldest_doubt_age_seconds[5m])) > 900
        annotations:
          summary: A submit has been in doubt for 15 minutes. List the doubts, and resolve it.
      - alert: OnceSweepHasStopped
        expr: (sum(increase(tower_once_sweeps_total{result="ok"}[15m])) or vector(0)) == 0
        for: 15m
        annotations:
          summary: No sweep is finishing, so doubts are neither settled nor seen.
      - alert: OnceReconcilerIsFailing
        expr: sum(increase(tower_once_resolutions_total{result="failed"}[5m])) > 0
        for: 15m
        annotations:
          summary: The reconciler cannot tell. Its errors are in the log.
      - alert: OnceStoreIsFailing
        expr: sum(rate(tower_once_decisions_total{decision=~"store-unavailable|bypass"}[5m])) > 0
        for: 6m
        annotations:
          summary: Writes are refused or unprotected. Look at the store, and at max_detached.
      - alert: OnceLeasesAreLost
        expr: sum(increase(tower_once_leases_lost_total[10m])) > 0
        annotations:
          summary: Look for a slow store or blocked threads, or raise the lease.
