# attnd on the first GPU, with Prometheus and Grafana. Every port is on loopback; up.sh goes further.
name: attnd

services:
  attnd-0:
    extends: {file: parts.yaml, service: replica}
    image: attnd:cuda
    build: {context: ../.., target: cuda}
    environment: {ATTND_REPLICA: attnd-0}
    volumes: ["attnd-0-state:/var/lib/attnd"]
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu]}

  prometheus:
    extends: {file: parts.yaml, service: confined}
    image: prom/prometheus:v3.13.2
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=${RETENTION:-15d}
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    extends: {file: parts.yaml, service: confined}
    image: grafana/grafana:13.1.3
    # There is no account, and so no password: whoever reaches the port may look, and change nothing.
    environment:
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      # On a read-only root, updating a bundled data source at start fails, and leaves it unloaded.
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/attnd.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ../grafana/datasource.yaml:/etc/grafana/provisioning/datasources/attnd.yaml:ro
      - ../grafana/provider.yaml:/etc/grafana/provisioning/dashboards/attnd.yaml:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]

volumes:
  attnd-0-state:
  kernels:
  prometheus:
  grafana:
