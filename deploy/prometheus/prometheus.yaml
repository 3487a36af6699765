global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - rules.yaml

# Targets are listed, not discovered, so that one that has died stays as `up == 0`.
scrape_configs:
  - job_name: attnd
    file_sd_configs:
      - files: [targets/replicas.yaml]
  - job_name: attnd-proxy
    file_sd_configs:
      - files: [targets/proxy*.yaml]
