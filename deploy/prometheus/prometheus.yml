global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  - job_name: stream-pv
    # Docker's DNS lists every replica, so `--scale` needs no change here.
    dns_sd_configs:
      - names: [stream-pv]
        type: A
        port: 9108
        refresh_interval: 5s
