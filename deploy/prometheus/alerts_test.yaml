rule_files: [alerts.yaml]
tests:
  - name: a healthy cluster is quiet
    interval: 1m
    input_series:
      - {series: 'berth_ready{instance="a"}', values: 1x30}
      - {series: 'up{job="berth",instance="a"}', values: 1x30}
      - {series: 'berth_range_fullest_node_ratio{range="game"}', values: 0.89x30}
      - {series: 'berth_refusals_total{code="range_exhausted"}', values: 4x30}
      - {series: 'berth_agent_behind_seconds{node="n1"}', values: 0x30}
      - {series: 'berth_claims_in_state{firewall="unguarded"}', values: 0x30}
      - {series: 'berth_claims_in_state{firewall="pending"}', values: 9x30}
      - {series: 'berth_claims_in_state{firewall="unknown",instance="a"}', values: 0x30}
      - {series: 'berth_claims_in_state{firewall="unknown",instance="cut-off"}', values: 50x30}
      - {series: 'berth_firewall_drops_total{range="tools"}', values: 0+600x30}
      - {series: 'berth_nodes_in_state{state="draining"}', values: 3x30}
      - {series: 'berth_commit_duration_seconds_bucket{le="0.004"}', values: 0+10x30}
      - {series: 'berth_commit_duration_seconds_bucket{le="+Inf"}', values: 0+10x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
  - name: every alert can fire
    interval: 1m
    input_series:
      - {series: 'berth_ready{instance="a"}', values: 0x30}
      - {series: 'berth_adapters_out_of_step{instance="a"}', values: 1x30}
      - {series: 'berth_source_stale{source="cdn"}', values: 1x30}
      - {series: 'berth_store_full{instance="a"}', values: 1x30}
      - {series: 'berth_range_fullest_node_ratio{range="game"}', values: 0.9x30}
      - {series: 'berth_refusals_total{code="range_exhausted"}', values: 0+1x30}
      - {series: 'berth_agent_behind_seconds{node="n1"}', values: 30x30}
      - {series: 'berth_claims_in_state{firewall="unguarded"}', values: 1x30}
      - {series: 'berth_claims_in_state{firewall="unknown"}', values: 1x30}
      - {series: 'berth_firewall_drops_total{range="tools"}', values: 0+60000x30}
      - {series: 'berth_nodes_in_state{state="held_back"}', values: 1x30}
      - {series: 'berth_nodes_in_state{state="silent"}', values: 1x30}
      - {series: 'berth_commit_duration_seconds_bucket{le="1.024"}', values: 0x30}
      - {series: 'berth_commit_duration_seconds_bucket{le="+Inf"}', values: 0+10x30}
      - {series: 'berth_certificate_expiry_timestamp_seconds{instance="a"}', values: 86400x30}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 30m
        exp_samples: [{labels: "{}", value: 15}]
