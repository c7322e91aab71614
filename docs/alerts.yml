# Prometheus rules for tower-once. The first three work only while `sweep_every` is running.
groups:
  - name: tower-once
    rules:
      - alert: OnceDoubtIsOld
        # Instances take turns to sweep, so take the maximum over all of them, and over several turns.
        expr: max by (namespace) (max_over_time(tower_once_oldest_doubt_age_seconds[5m])) > 900
        annotations:
          summary: A submit has been in doubt for 15 minutes. Look its effect up, and settle it.
      - alert: OnceSweepHasStopped
        expr: (sum(increase(tower_once_sweeps_total{result="ok"}[15m])) or vector(0)) == 0
        for: 15m
        annotations:
          summary: No sweep is finishing, so doubts are not being settled or reported.
      - alert: OnceReconcilerIsFailing
        expr: sum(increase(tower_once_resolutions_total{result="failed"}[5m])) > 0
        for: 15m
        annotations:
          summary: The reconciler keeps failing. Its errors are in the log.
      - alert: OnceStoreIsFailing
        expr: sum(rate(tower_once_decisions_total{decision=~"store-unavailable|bypass"}[5m])) > 0
        for: 6m
        annotations:
          summary: Requests are being refused, or are running unprotected. Check the store and max_detached.
      - alert: OnceLeasesAreLost
        expr: sum(increase(tower_once_leases_lost_total[10m])) > 0
        annotations:
          summary: Runs are losing their leases. Look for a slow store or blocked threads, or raise the lease.
      - alert: OnceStoreMayHaveLostRecords
        expr: sum(increase(tower_once_store_losses_total[10m])) > 0
        annotations:
          summary: Redis restarted, failed over or was flushed. Recent records were restored, but older ones may be gone.
