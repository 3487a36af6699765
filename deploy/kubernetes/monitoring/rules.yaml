# Made from deploy/prometheus/rules.yaml. Change that, then here: ./wrap-rules.sh >rules.yaml
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: attnd
spec:
  groups:
    - name: attnd-records
      rules:
        - record: instance_status:attnd_requests:rate1m
          expr: sum by (namespace, instance, status) (rate(attnd_requests_total{route!~".*/health/.*|/metrics"}[1m]))
        - record: instance:attnd_requests:rate1m
          expr: sum by (namespace, instance) (instance_status:attnd_requests:rate1m)
        - record: instance:attnd_errors:rate1m
          expr: |
            sum by (namespace, instance) (instance_status:attnd_requests:rate1m{status=~"500|503|504"})
            or 0 * instance:attnd_requests:rate1m
        - record: instance:attnd_overloaded:rate1m
          expr: |
            sum by (namespace, instance) (instance_status:attnd_requests:rate1m{status="429"})
            or 0 * instance:attnd_requests:rate1m
        - record: instance:attnd_cache_full:rate1m
          expr: |
            sum by (namespace, instance) (instance_status:attnd_requests:rate1m{status="507"})
            or 0 * instance:attnd_requests:rate1m
        - record: le:attnd_attention_duration_seconds:rate1m
          expr: sum by (namespace, le) (rate(attnd_request_duration_seconds_bucket{route=~"/v1/attention|/v2/.*/infer"}[1m]))
        - record: stage_le:attnd_stage_duration_seconds:rate1m
          expr: sum by (namespace, stage, le) (rate(attnd_stage_duration_seconds_bucket[1m]))
        - record: instance:attnd_batch_requests:mean1m
          expr: |
            sum by (namespace, instance) (rate(attnd_batch_requests_sum[1m]))
            / sum by (namespace, instance) (rate(attnd_batch_requests_count[1m]))
        - record: instance:attnd_flops:rate1m
          expr: sum by (namespace, instance) (rate(attnd_flops_total[1m]))
        - record: instance:attnd_queue_fill:ratio
          expr: |
            max by (namespace, instance) (
              attnd_queue_requests / attnd_queue_capacity_requests > attnd_queue_bytes / attnd_queue_capacity_bytes
              or attnd_queue_bytes / attnd_queue_capacity_bytes
            )
        - record: instance:attnd_cache_fill:ratio
          expr: |
            max by (namespace, instance) (
              attnd_cache_total_bytes / (attnd_cache_total_capacity_bytes > 0)
              or attnd_cache_bytes / (attnd_cache_capacity_bytes > 0)
            )
        - record: instance_tier:attnd_tier_fill:ratio
          expr: max by (namespace, instance, tier) (attnd_tier_bytes / (attnd_tier_capacity_bytes > 0))
        - record: instance_source_target:attnd_tier_copied_bytes:rate1m
          expr: sum by (namespace, instance, source, target) (rate(attnd_tier_copied_bytes_total[1m]))
        - record: instance_tenant_status:attnd_tenant_requests:rate1m
          expr: sum by (namespace, instance, tenant, status) (rate(attnd_tenant_requests_total[1m]))
        - record: instance_tenant:attnd_tenant_requests:rate1m
          expr: sum by (namespace, instance, tenant) (instance_tenant_status:attnd_tenant_requests:rate1m)
        - record: instance_tenant:attnd_tenant_errors:rate1m
          expr: |
            sum by (namespace, instance, tenant) (instance_tenant_status:attnd_tenant_requests:rate1m{status=~"500|503|504"})
            or 0 * instance_tenant:attnd_tenant_requests:rate1m
        - record: instance_tenant:attnd_tenant_refusals:rate1m
          expr: |
            sum by (namespace, instance, tenant) (instance_tenant_status:attnd_tenant_requests:rate1m{status=~"429|507"})
            or 0 * instance_tenant:attnd_tenant_requests:rate1m
        - record: tenant_le:attnd_tenant_request_duration_seconds:rate1m
          expr: sum by (namespace, tenant, le) (rate(attnd_tenant_request_duration_seconds_bucket[1m]))
        - record: instance_tenant:attnd_tenant_device_seconds:rate1m
          expr: sum by (namespace, instance, tenant) (rate(attnd_tenant_device_seconds_total[1m]))
    - name: attnd-alerts
      rules:
        - alert: AttndNoReplicaReady
          expr: sum by (namespace) (attnd_ready or 0 * up{job="attnd"}) == 0
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: No replica is ready.
            action: Read a replica's log. A first start compiles for minutes on few cores; an exit at start names its cause.
        - alert: AttndNotScraped
          expr: absent(up{job="attnd"})
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Prometheus knows of no replica, so no other alert can fire.
            action: See that replicas exist, and that the targets file or the ServiceMonitor selects them.
        - alert: AttndReplicaDown
          expr: up{job="attnd"} == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} does not answer."
            action: Look for an exit status or an out-of-memory kill, then at its host. Its caches wait in its state folder, if it has one.
        - alert: AttndReplicaNotReady
          expr: attnd_ready == 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} has not been ready for longer than a start or a retirement takes."
            action: Read its log, and run nvidia-smi on its host. If it is still compiling, give it more cores.
        - alert: AttndErrors
          expr: instance:attnd_errors:rate1m / instance:attnd_requests:rate1m > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."
            action: For 500 or 503, find a request_id in its log. For 504, callers' timeout_ms is passing, so add replicas.
        - alert: AttndSlow
          expr: histogram_quantile(0.99, le:attnd_attention_duration_seconds:rate1m) > 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "One attention request in a hundred takes over {{ $value | humanizeDuration }}."
            action: See the dashboard's stages. For queue or kernel, add replicas; for the others, send safetensors and use caches.
        - alert: AttndQueueFilling
          expr: avg_over_time(instance:attnd_queue_fill:ratio[2m]) > 0.8
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The queue of {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
            action: Add replicas. If only this one is full, its caches are the busy ones, so move some with export and import.
        - alert: AttndOverloaded
          expr: instance:attnd_overloaded:rate1m / instance:attnd_requests:rate1m > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of its requests with 429."
            action: Add replicas, or raise the autoscaler's maximum. If the log blames the device's memory, lower --cache-bytes.
        - alert: AttndCacheFilling
          expr: instance:attnd_cache_fill:ratio > 0.9
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "The cache memory of {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
            action: Raise the lowest tier's budget or add replicas, unless resident tensors fill it, which give way by themselves.
        - alert: AttndCacheFull
          expr: instance:attnd_cache_full:rate1m > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} refuses appends with 507."
            action: Have callers delete finished caches or lower ttl_seconds; then raise the budget that the error names, or add replicas.
        - alert: AttndTierThrashing
          expr: |
            sum by (namespace, instance, source) (instance_source_target:attnd_tier_copied_bytes:rate1m{target="device"})
            * 60 / on (namespace, instance) group_left max by (namespace, instance) (attnd_cache_capacity_bytes > 0) > 2
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} refills its pool from the {{ $labels.source }} {{ $value | humanize }} times a minute."
            action: Its calls wait for those copies. From the host, raise --cache-bytes; from the disk, --host-cache-bytes; or add replicas.
        - alert: AttndStateFailing
          expr: attnd_state_failing == 1
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} cannot write its state folder, so a crash may bring back deleted caches or tokens."
            action: Its log has the cause. Free or grow the volume, and do not restart it until this ends, or it loses the newest tokens.
        - alert: AttndStateLagging
          expr: attnd_state_lag_seconds > 30
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The state folder of {{ $labels.instance }} is {{ $value | humanizeDuration }} behind its caches."
            action: The disk is slower than the appends. Give it a faster volume, or raise --sync-seconds, which writes less.
        - alert: AttndStateDamaged
          expr: |
            (attnd_state_errors_total{kind!="write"} unless attnd_state_errors_total offset 15m
            or increase(attnd_state_errors_total{kind!="write"}[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} found its state folder damaged, or could not read it."
            action: Its log names the file. Only the caches in the damaged part are lost. Check the disk, and who else writes there.
        - alert: AttndEngineRestarted
          expr: increase(attnd_engine_restarts_total[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "The engine of {{ $labels.instance }} restarted, and lost all of its caches that no state folder had."
            action: Read its log before "the engine died", and dmesg for Xid errors. If it recurs on one card, take that out.
        - alert: AttndKernelFallback
          expr: attnd_backend_fallback == 1
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} has fallen back from the Hopper kernel to a slower one."
            action: Read fallback in its /v1/info for the cause. Check that it runs the pinned Triton, then restart it.
        - alert: AttndTenantsFileRefused
          expr: increase(attnd_tenants_reloads_total{result="refused"}[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} refused a changed tenants file, so its old keys and quotas are in force."
            action: Its log has the cause and the line. Mend the file and signal again, since no replica can start with it.
        - alert: AttndProxyDown
          expr: up{job="attnd-proxy"} == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "The proxy {{ $labels.instance }} does not answer."
            action: Read its log, and restart it. It holds no state, so no cache is lost.
        - alert: AttndProxyErrors
          expr: |
            sum by (namespace) (rate(haproxy_frontend_http_responses_total{job="attnd-proxy", proxy="api", code="5xx"}[1m]))
            / sum by (namespace) (rate(haproxy_frontend_http_responses_total{job="attnd-proxy", proxy="api"}[1m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the answers that leave the proxy are 5xx."
            action: The proxy's log names the replica. If that is gone for good, its callers must make new caches.
