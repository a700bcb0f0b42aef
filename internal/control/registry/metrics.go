package registry

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

type metrics struct {
	commitSeconds, batchSize prometheus.Histogram
	watchResets              prometheus.Counter
}

func newMetrics() metrics {
	return metrics{
		commitSeconds: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "berth_commit_duration_seconds", Help: "Time that etcd took for one commit.", Buckets: prometheus.ExponentialBuckets(0.00025, 2, 14)}),
		batchSize: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "berth_commit_requests", Help: "Requests that shared one commit.", Buckets: prometheus.ExponentialBuckets(1, 2, 9)}),
		watchResets: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "berth_watch_resets_total", Help: "Watchers that fell too far behind and were sent a new snapshot."}),
	}
}

// Describe implements prometheus.Collector. It describes nothing, since the
// series come and go with ranges and nodes.
func (r *Registry) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (r *Registry) Collect(ch chan<- prometheus.Metric) {
	ch <- r.metrics.commitSeconds
	ch <- r.metrics.batchSize
	ch <- r.metrics.watchResets

	var usage []api.Usage
	var nodes []api.Node
	var sources []api.NamedSource
	var claims, watchers int
	var stale float64
	r.View(func(s *ledger.State) {
		usage, nodes, claims, watchers = s.Usage(""), s.Nodes(), s.ClaimCount(), len(r.watchers.all)
		sources = s.SourceList()
		for _, a := range s.Adapters(time.Now()) {
			stale += count(a.Trouble() != "")
		}
	})
	ready := series(ch, prometheus.GaugeValue, "berth_ready", "1 while this server can answer and store changes.")
	ready(count(r.Ready() == nil && r.Writable() == nil))
	series(ch, prometheus.GaugeValue, "berth_store_full", "1 if the store had no room for the latest new claim.")(count(r.full.Load()))
	series(ch, prometheus.GaugeValue, "berth_queued_requests", "Changes that wait for a commit.")(float64(r.queued.Load()))
	series(ch, prometheus.GaugeValue, "berth_watchers", "Open watches.")(float64(watchers))
	if r.Loaded() {
		series(ch, prometheus.GaugeValue, "berth_claims", "Live claims.")(float64(claims))
		series(ch, prometheus.GaugeValue, "berth_adapters_out_of_step", "Adapters that are silent, or cannot follow their system.")(stale)
		r.collectRanges(ch, usage)
		r.collectNodes(ch, nodes)
		r.collectClaims(ch)
		collectSources(ch, sources)
	}
}

func collectSources(ch chan<- prometheus.Metric, sources []api.NamedSource) {
	size := series(ch, prometheus.GaugeValue, "berth_source_networks", "Networks in a named source.", "source")
	stale := series(ch, prometheus.GaugeValue, "berth_source_stale", "1 if a named source could not be refreshed, or has no value yet.", "source")
	refreshed := series(ch, prometheus.GaugeValue, "berth_source_refreshed_timestamp_seconds", "When a named source last got a whole value; 0 if never.", "source")
	for _, s := range sources {
		size(float64(s.Networks.Len()), s.Name)
		stale(count(s.Trouble(time.Now()) != ""), s.Name)
		refreshed(float64(max(0, s.Status.Refreshed.Unix())), s.Name)
	}
}

func (r *Registry) collectRanges(ch chan<- prometheus.Metric, usage []api.Usage) {
	used := series(ch, prometheus.GaugeValue, "berth_range_ports_used", "Numbers held in either protocol, over all nodes.", "range")
	free := series(ch, prometheus.GaugeValue, "berth_range_ports_free", "Numbers free in both protocols, over all nodes.", "range")
	fullest := series(ch, prometheus.GaugeValue, "berth_range_fullest_node_ratio", "Share of the range that is used on its fullest node.", "range")
	drops := series(ch, prometheus.CounterValue, "berth_firewall_drops_total", "Packets that the agents' rules dropped.", "range")
	unlimited := series(ch, prometheus.CounterValue, "berth_firewall_unlimited_total", "Packets that got past perSource, since a node could count no more callers.", "range")
	for _, u := range usage {
		used(float64(u.Used), u.Range)
		if u.Size > 0 { // ports: other has no size
			free(float64(u.Free), u.Range)
			fullest(float64(u.FullestUsed)/float64(u.Size), u.Range)
		}
		r.agents.mu.Lock()
		dropped, passed := r.agents.drops[u.Range], r.agents.unlimited[u.Range]
		r.agents.mu.Unlock()
		drops(float64(dropped), u.Range)
		unlimited(float64(passed), u.Range)
	}
}

func (r *Registry) collectNodes(ch chan<- prometheus.Metric, nodes []api.Node) {
	lag := series(ch, prometheus.GaugeValue, "berth_agent_lag_seconds", "How long a change had waited for the agent at its latest heartbeat.", "node")
	behind := series(ch, prometheus.GaugeValue, "berth_agent_behind_seconds", "How long the oldest change that the agent has not confirmed has been waiting.", "node")
	states := map[string]float64{}
	for _, n := range nodes {
		s := r.WithPulse(n).Status
		if s.Agent {
			lag(time.Duration(s.Lag).Seconds(), n.Name)
			behind(r.agents.behind(n.Name).Seconds(), n.Name)
		}
		late := s.Agent && !s.LastHeard.IsZero() && time.Since(s.LastHeard) > r.cfg.SilentAfter
		states["silent"] += count(s.Silent || late)
		states["draining"] += count(s.Draining)
		states["recovering"] += count(s.Recovering)
		states["held_back"] += count(len(s.HeldBack) > 0)
		states["failing"] += count(s.Problem != "")
	}
	series(ch, prometheus.GaugeValue, "berth_nodes", "Registered nodes.")(float64(len(nodes)))
	inState := series(ch, prometheus.GaugeValue, "berth_nodes_in_state", "Nodes that are silent, draining, recovering, held_back or failing.", "state")
	for state, n := range states {
		inState(n, state)
	}
}

func (r *Registry) collectClaims(ch chan<- prometheus.Metric) {
	states := map[api.FirewallState]float64{api.Enforced: 0, api.Pending: 0, api.Unguarded: 0, api.Unknown: 0}
	cursor := r.cursor(api.ClaimFilter{}, "", false)
	for more := true; more; {
		r.View(func(s *ledger.State) {
			var claims []api.Claim
			claims, more = cursor.Next(scanStep, api.ClaimFilter{})
			for _, c := range claims {
				states[s.ClaimEnforcement(c, r.Confirmation(c.Node)).Firewall]++
			}
		})
	}
	inState := series(ch, prometheus.GaugeValue, "berth_claims_in_state", "Claims whose firewall is enforced, pending, unguarded or unknown.", "firewall")
	for state, n := range states {
		inState(n, string(state))
	}
}

// series returns a function that emits samples of one metric.
func series(ch chan<- prometheus.Metric, kind prometheus.ValueType, name, help string, labels ...string) func(float64, ...string) {
	desc := prometheus.NewDesc(name, help, labels, nil)
	return func(value float64, labelValues ...string) {
		ch <- prometheus.MustNewConstMetric(desc, kind, value, labelValues...)
	}
}

func count(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
