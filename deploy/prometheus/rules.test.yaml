# promtool test rules deploy/prometheus/rules.test.yaml
#
# In each test, attnd-0 has the trouble and attnd-1 stays just short of it. Each asks for all that fires,
# before the alert is due and after, so that a second alert for the same cause fails it too.
rule_files: [rules.yaml]
evaluation_interval: 30s

tests:
  - name: No replica is ready, whether it is starting or dead
    interval: 30s
    input_series:
      - {series: 'up{job="attnd", namespace="a", instance="attnd-0"}', values: 1x20}
      - {series: 'attnd_ready{job="attnd", namespace="a", instance="attnd-0"}', values: 0x20}
      - {series: 'up{job="attnd", namespace="b", instance="attnd-0"}', values: 0x20}
      - {series: 'up{job="attnd", namespace="c", instance="attnd-0"}', values: 1x20}
      - {series: 'attnd_ready{job="attnd", namespace="c", instance="attnd-0"}', values: 0x20}
      - {series: 'up{job="attnd", namespace="c", instance="attnd-1"}', values: 1x20}
      - {series: 'attnd_ready{job="attnd", namespace="c", instance="attnd-1"}', values: 1x20}
    promql_expr_test:
      - {eval_time: 1m, expr: &firing 'count by (alertname, namespace, instance) (ALERTS{alertstate="firing"})'}
      - eval_time: 4m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="AttndNoReplicaReady", namespace="a"}', value: 1}
          - {labels: '{alertname="AttndNoReplicaReady", namespace="b"}', value: 1}
          - {labels: '{alertname="AttndReplicaDown", namespace="b", instance="attnd-0"}', value: 1}

  - name: Nothing is scraped
    interval: 30s
    input_series:
      - {series: 'up{job="another"}', values: 1x20}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing}
      - {eval_time: 6m, expr: *firing, exp_samples: [{labels: '{alertname="AttndNotScraped"}', value: 1}]}

  - name: A replica dies, and another only restarts
    interval: 30s
    input_series:
      - {series: 'up{job="attnd", instance="attnd-0"}', values: 1 0x20}
      - {series: 'up{job="attnd", instance="attnd-1"}', values: 1 0 0 0 1x20}
      - {series: 'attnd_ready{job="attnd", instance="attnd-1"}', values: 1 stale _ _ 1x20}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing}
      - eval_time: 4m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndReplicaDown", instance="attnd-0"}', value: 1}]

  - name: A replica never gets ready, and another retires for seven minutes
    interval: 30s
    input_series:
      - &scraped {series: 'up{job="attnd", instance="attnd-2"}', values: 1x60}
      - &ready {series: 'attnd_ready{job="attnd", instance="attnd-2"}', values: 1x60}
      - {series: 'attnd_ready{job="attnd", instance="attnd-0"}', values: 0x40}
      - {series: 'attnd_ready{job="attnd", instance="attnd-1"}', values: 1x18 0x14}
    promql_expr_test:
      - {eval_time: 14m, expr: *firing}
      - eval_time: 16m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndReplicaNotReady", instance="attnd-0"}', value: 1}]

  - name: Requests fail; failed probes and callers' mistakes do not count
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_requests_total{instance="attnd-0", route="/v1/attention", status="200"}', values: 0+985x20}
      - {series: 'attnd_requests_total{instance="attnd-0", route="/v1/attention", status="500"}', values: 0+5x20}
      - {series: 'attnd_requests_total{instance="attnd-0", route="/v1/attention", status="503"}', values: 0+5x20}
      - {series: 'attnd_requests_total{instance="attnd-0", route="/v1/attention", status="504"}', values: 0+5x20}
      - {series: 'attnd_requests_total{instance="attnd-1", route="/v1/attention", status="422"}', values: 0+991x20}
      - {series: 'attnd_requests_total{instance="attnd-1", route="/v1/attention", status="500"}', values: 0+9x20}
      - {series: 'attnd_requests_total{instance="attnd-1", route="/health/ready", status="503"}', values: 0+99x20}
      - {series: 'attnd_requests_total{instance="attnd-1", route="/v2/health/ready", status="503"}', values: 0+99x20}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing}
      - {eval_time: 7m, expr: *firing, exp_samples: [{labels: '{alertname="AttndErrors", instance="attnd-0"}', value: 1}]}

  - name: Attention is slow over both protocols; an export may take long
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_request_duration_seconds_bucket{namespace="a", route="/v1/attention", le="1"}', values: 0+980x30}
      - {series: 'attnd_request_duration_seconds_bucket{namespace="a", route="/v1/attention", le="5"}', values: 0+1000x30}
      - {series: 'attnd_request_duration_seconds_bucket{namespace="a", route="/v1/attention", le="+Inf"}', values: 0+1000x30}
      - {series: 'attnd_request_duration_seconds_bucket{namespace="b", route="/v2/models/{name}/infer", le="5"}', values: 0+9x30}
      - {series: 'attnd_request_duration_seconds_bucket{namespace="b", route="/v2/models/{name}/infer", le="+Inf"}', values: 0+9x30}
      - {series: 'attnd_request_duration_seconds_bucket{namespace="c", route="/v1/attention", le="1"}', values: 0+995x30}
      - {series: 'attnd_request_duration_seconds_bucket{namespace="c", route="/v1/attention", le="5"}', values: 0+1000x30}
      - {series: 'attnd_request_duration_seconds_bucket{namespace="c", route="/v1/attention", le="+Inf"}', values: 0+1000x30}
      - {series: 'attnd_request_duration_seconds_bucket{namespace="c", route="/v1/caches/{id}/export", le="5"}', values: 0+99x30}
      - {series: 'attnd_request_duration_seconds_bucket{namespace="c", route="/v1/caches/{id}/export", le="+Inf"}', values: 0+99x30}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing}
      - eval_time: 12m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="AttndSlow", namespace="a"}', value: 1}
          - {labels: '{alertname="AttndSlow", namespace="b"}', value: 1}

  - name: The queue fills, by count on attnd-0 and by bytes on attnd-2
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_queue_requests{instance="attnd-0"}', values: 85x20}
      - {series: 'attnd_queue_requests{instance="attnd-1"}', values: 75x20}
      - {series: 'attnd_queue_requests{instance="attnd-2"}', values: 1x20}
      - {series: 'attnd_queue_capacity_requests{instance="attnd-0"}', values: 100x20}
      - {series: 'attnd_queue_capacity_requests{instance="attnd-1"}', values: 100x20}
      - {series: 'attnd_queue_capacity_requests{instance="attnd-2"}', values: 100x20}
      - {series: 'attnd_queue_bytes{instance="attnd-0"}', values: 10x20}
      - {series: 'attnd_queue_bytes{instance="attnd-1"}', values: 750x20}
      - {series: 'attnd_queue_bytes{instance="attnd-2"}', values: 850x20}
      - {series: 'attnd_queue_capacity_bytes{instance="attnd-0"}', values: 1000x20}
      - {series: 'attnd_queue_capacity_bytes{instance="attnd-1"}', values: 1000x20}
      - {series: 'attnd_queue_capacity_bytes{instance="attnd-2"}', values: 1000x20}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing}
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="AttndQueueFilling", instance="attnd-0"}', value: 1}
          - {labels: '{alertname="AttndQueueFilling", instance="attnd-2"}', value: 1}

  - name: Callers are refused
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_requests_total{instance="attnd-0", route="/v1/attention", status="200"}', values: 0+94x20}
      - {series: 'attnd_requests_total{instance="attnd-0", route="/v1/attention", status="429"}', values: 0+6x20}
      - {series: 'attnd_requests_total{instance="attnd-1", route="/v1/attention", status="200"}', values: 0+96x20}
      - {series: 'attnd_requests_total{instance="attnd-1", route="/v1/attention", status="429"}', values: 0+4x20}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing}
      - eval_time: 7m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndOverloaded", instance="attnd-0"}', value: 1}]

  - name: Cache memory fills; a replica with no pool is not full
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_cache_bytes{instance="attnd-0"}', values: 95x30}
      - {series: 'attnd_cache_bytes{instance="attnd-1"}', values: 85x30}
      - {series: 'attnd_cache_bytes{instance="attnd-2"}', values: 0x30}
      - {series: 'attnd_cache_capacity_bytes{instance="attnd-0"}', values: 100x30}
      - {series: 'attnd_cache_capacity_bytes{instance="attnd-1"}', values: 100x30}
      - {series: 'attnd_cache_capacity_bytes{instance="attnd-2"}', values: 0x30}
    promql_expr_test:
      - {eval_time: 9m, expr: *firing}
      - eval_time: 11m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndCacheFilling", instance="attnd-0"}', value: 1}]

  - name: Appends are refused for minutes, and on attnd-1 once
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_requests_total{instance="attnd-0", route="/v1/attention", status="507"}', values: 0+1x20}
      - {series: 'attnd_requests_total{instance="attnd-1", route="/v1/attention", status="507"}', values: 0 0 1x20}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing}
      - eval_time: 7m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndCacheFull", instance="attnd-0"}', value: 1}]

  - name: With tiers, a full device is no trouble, but a full whole is
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_cache_bytes{instance="attnd-1"}', values: 100x30}
      - {series: 'attnd_cache_capacity_bytes{instance="attnd-1"}', values: 100x30}
      - {series: 'attnd_cache_total_bytes{instance="attnd-0"}', values: 950x30}
      - {series: 'attnd_cache_total_bytes{instance="attnd-1"}', values: 850x30}
      - {series: 'attnd_cache_total_capacity_bytes{instance="attnd-0"}', values: 1000x30}
      - {series: 'attnd_cache_total_capacity_bytes{instance="attnd-1"}', values: 1000x30}
    promql_expr_test:
      - eval_time: 11m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndCacheFilling", instance="attnd-0"}', value: 1}]

  - name: The pool is refilled three times a minute, and on attnd-1 once
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_cache_capacity_bytes{instance="attnd-0"}', values: 100x30}
      - {series: 'attnd_cache_capacity_bytes{instance="attnd-1"}', values: 100x30}
      - {series: 'attnd_tier_copied_bytes_total{instance="attnd-0", source="disk", target="device"}', values: 0+150x30}
      - {series: 'attnd_tier_copied_bytes_total{instance="attnd-1", source="host", target="device"}', values: 0+50x30}
      - {series: 'attnd_tier_copied_bytes_total{instance="attnd-1", source="device", target="disk"}', values: 0+900x30}
    promql_expr_test:
      - {eval_time: 9m, expr: *firing}
      - eval_time: 13m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndTierThrashing", instance="attnd-0"}', value: 1}]

  - name: The state folder fails, lags, or is damaged
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_state_failing{instance="attnd-0"}', values: 0 0 0 1 1 0x60}
      - {series: 'attnd_state_lag_seconds{instance="attnd-0"}', values: 2x9 40x14 2x40}
      - {series: 'attnd_state_lag_seconds{instance="attnd-1"}', values: 20x64}
      - {series: 'attnd_state_errors_total{instance="attnd-0", kind="write"}', values: 0 0 0 9x60}
      - {series: 'attnd_state_errors_total{instance="attnd-0", kind="damaged"}', values: 0x30 1x30}
    promql_expr_test:
      - {eval_time: 1m, expr: *firing}
      - eval_time: 2m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndStateFailing", instance="attnd-0"}', value: 1}]
      - {eval_time: 9m, expr: *firing}
      - eval_time: 11m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndStateLagging", instance="attnd-0"}', value: 1}]
      - eval_time: 17m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndStateDamaged", instance="attnd-0"}', value: 1}]

  - name: An engine restarts; a new server's counter going back to 0 is no restart
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_engine_restarts_total{instance="attnd-0"}', values: 0x4 1x50}
      - {series: 'attnd_engine_restarts_total{instance="attnd-1"}', values: 3x4 0x50}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing}
      - eval_time: 3m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndEngineRestarted", instance="attnd-0"}', value: 1}]
      - {eval_time: 18m, expr: *firing}

  - name: A replica falls back from the Hopper kernel
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_backend_fallback{instance="attnd-0"}', values: 0 0 1x10}
      - {series: 'attnd_backend_fallback{instance="attnd-1"}', values: 0x12}
    promql_expr_test:
      - {eval_time: 1m, expr: *firing}
      - eval_time: 3m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndKernelFallback", instance="attnd-0"}', value: 1}]

  - name: A tenants file is refused; one that is taken, or a new server's counter at 0, is no trouble
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'attnd_tenants_reloads_total{instance="attnd-0", result="refused"}', values: 0x4 1x50}
      - {series: 'attnd_tenants_reloads_total{instance="attnd-1", result="refused"}', values: 3x4 0x50}
      - {series: 'attnd_tenants_reloads_total{instance="attnd-1", result="ok"}', values: 0+1x54}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing}
      - eval_time: 3m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndTenantsFileRefused", instance="attnd-0"}', value: 1}]
      - {eval_time: 18m, expr: *firing}

  - name: Use by tenant, with zeros for one that has had no error
    interval: 30s
    input_series:
      - {series: 'attnd_tenant_requests_total{tenant="search", status="200"}', values: 0+300x10}
      - {series: 'attnd_tenant_requests_total{tenant="search", status="504"}', values: 0+30x10}
      - {series: 'attnd_tenant_requests_total{tenant="search", status="429"}', values: 0+60x10}
      - {series: 'attnd_tenant_requests_total{tenant="search", status="507"}', values: 0+90x10}
      - {series: 'attnd_tenant_requests_total{tenant="chat", status="404"}', values: 0+120x10}
      - {series: 'attnd_tenant_device_seconds_total{tenant="search"}', values: 0+15x10}
      - {series: 'attnd_tenant_request_duration_seconds_bucket{tenant="chat", le="1.0"}', values: 0+30x10}
      - {series: 'attnd_tenant_request_duration_seconds_bucket{tenant="chat", le="+Inf"}', values: 0+30x10}
    promql_expr_test:
      - eval_time: 3m
        expr: sum by (tenant) (instance_tenant:attnd_tenant_requests:rate1m)
        exp_samples: [{labels: '{tenant="search"}', value: 16}, {labels: '{tenant="chat"}', value: 4}]
      - eval_time: 3m
        expr: sum by (tenant) (instance_tenant:attnd_tenant_errors:rate1m)
        exp_samples: [{labels: '{tenant="search"}', value: 1}, {labels: '{tenant="chat"}', value: 0}]
      - eval_time: 3m
        expr: sum by (tenant) (instance_tenant:attnd_tenant_refusals:rate1m)
        exp_samples: [{labels: '{tenant="search"}', value: 5}, {labels: '{tenant="chat"}', value: 0}]
      - eval_time: 3m
        expr: sum by (tenant) (instance_tenant:attnd_tenant_device_seconds:rate1m)
        exp_samples: [{labels: '{tenant="search"}', value: 0.5}]
      - eval_time: 3m
        expr: histogram_quantile(0.5, tenant_le:attnd_tenant_request_duration_seconds:rate1m)
        exp_samples: [{labels: '{tenant="chat"}', value: 0.5}]

  - name: A proxy dies
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'up{job="attnd-proxy", instance="proxy-0"}', values: 0x10}
      - {series: 'up{job="attnd-proxy", instance="proxy-1"}', values: 1x10}
    promql_expr_test:
      - {eval_time: 1m, expr: *firing}
      - eval_time: 3m
        expr: *firing
        exp_samples: [{labels: '{alertname="AttndProxyDown", instance="proxy-0"}', value: 1}]

  - name: The proxy answers with errors
    interval: 30s
    input_series:
      - *scraped
      - *ready
      - {series: 'haproxy_frontend_http_responses_total{job="attnd-proxy", namespace="a", proxy="api", code="2xx"}', values: 0+980x20}
      - {series: 'haproxy_frontend_http_responses_total{job="attnd-proxy", namespace="a", proxy="api", code="5xx"}', values: 0+20x20}
      - {series: 'haproxy_frontend_http_responses_total{job="attnd-proxy", namespace="b", proxy="api", code="4xx"}', values: 0+995x20}
      - {series: 'haproxy_frontend_http_responses_total{job="attnd-proxy", namespace="b", proxy="api", code="5xx"}', values: 0+5x20}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing}
      - {eval_time: 7m, expr: *firing, exp_samples: [{labels: '{alertname="AttndProxyErrors", namespace="a"}', value: 1}]}
