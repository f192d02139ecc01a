# The token: reconciler token create --role read --name prometheus > reconciler.token
# The certificate: tls/cert.pem in the server's state folder. With one from a known authority, drop tls_config.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: reconciler
    scrape_interval: 30s
    scrape_timeout: 25s
    scheme: https
    authorization: {credentials_file: reconciler.token}
    tls_config: {ca_file: cert.pem, server_name: localhost}
    static_configs:
      - targets: ["head.example.org:8640"]
