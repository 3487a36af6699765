apiVersion: 1
providers:
  - {name: attnd, type: file, options: {path: /etc/grafana/dashboards}}
