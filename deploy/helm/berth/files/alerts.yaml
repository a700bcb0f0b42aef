# Alerts for Berth's servers, scraped as the job "berth". Every server reports
# the whole cluster, so each expression takes the maximum over them.
groups:
  - name: berth
    rules:
      - alert: BerthHasNoReadyServer
        expr: max(berth_ready) == 0 or absent(berth_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Berth server can grant ports. Rules and routes stay as they are.
          fix: Read /readyz of a server; it names the cause.
      - alert: BerthServerIsNotReady
        expr: berth_ready == 0 or up{job="berth"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, cut off from etcd, or out of space."
          fix: Read its /readyz and its log.
      - alert: BerthStoreIsFull
        expr: max(berth_store_full) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The store has no room for new claims. Releases and renewals go on.
          fix: Release claims, or raise the quota.
      - alert: BerthAdapterIsOutOfStep
        expr: min(berth_adapters_out_of_step) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An adapter is silent or cannot follow its system, so its claims and endpoints are stale.
          fix: berth adapters names it. Read its log.
      - alert: BerthSourceIsStale
        expr: min by (source) (berth_source_stale) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A named source cannot be refreshed. It keeps its last value, or has nobody if it never had one.
          fix: berth sources shows the error.
      - alert: BerthRangeIsNearlyFull
        expr: max by (range) (berth_range_fullest_node_ratio) >= 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Range {{ $labels.range }} is {{ $value | humanizePercentage }} full on a node.
          fix: berth doctor names the node. Add a span to the range.
      - alert: BerthRefusesClaims
        expr: sum(increase(berth_refusals_total{code="range_exhausted"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Claims were refused because a range is full.
          fix: Run berth ranges, and widen the full one.
      - alert: BerthAgentLags
        expr: max by (node) (berth_agent_behind_seconds) > 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The firewall of {{ $labels.node }} is behind; released ports may still be open.
          fix: Read the agent's log.
      - alert: BerthFirewallIsIncomplete
        expr: max by (state) (berth_nodes_in_state{state=~"failing|held_back"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Nodes in state {{ $labels.state }} leave ports unguarded.
          fix: Run berth doctor.
      - alert: BerthClaimsAreUnguarded
        expr: max(berth_claims_in_state{firewall="unguarded"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} claims have ports that are open beyond their ranges' sources."
          fix: berth claims gives the reason for each.
      - alert: BerthClaimsAreUnconfirmed
        expr: min(berth_claims_in_state{firewall="unknown"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agents of {{ $value }} claims are silent, so nobody knows whether their rules hold.
          fix: berth nodes names the nodes.
      - alert: BerthDropsManyPackets
        expr: max by (range) (rate(berth_firewall_drops_total[5m])) > 100
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Range {{ $labels.range }} drops {{ $value | humanize }} packets a second.
          fix: A caller may be missing from its sources, or somebody is scanning. Try berth explain.
      - alert: BerthNodesNeedAttention
        expr: max by (state) (berth_nodes_in_state{state=~"silent|recovering"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes are {{ $labels.state }}."
          fix: Run berth doctor.
      - alert: BerthCommitsAreSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(berth_commit_duration_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: etcd takes over half a second for a commit.
          fix: Check the latency of etcd's disks and links.
      - alert: BerthCertificateExpiresSoon
        expr: berth_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.instance }} ends within 14 days.
          fix: Renew it, as with berth tls init. The server notices the new files.
