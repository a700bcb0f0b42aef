//go:build e2e && linux

package bench_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/servertest"
)

// BenchmarkTargetServiceGrant makes 101 grants for a service of 10,000 claims on
// 100 nodes, and counts the store's revisions around each. The target is a
// median of one. It also compares their time with that of grants for one claim.
func BenchmarkTargetServiceGrant(b *testing.B) {
	const claims, nodes, rounds = 10000, 100, 101
	s := servertest.Start(b)
	s.AddRange(b, "tools", "7000-7999")
	for i := range nodes {
		s.AddNode(b, fmt.Sprint("node-", i), fmt.Sprint("10.0.0.", i+1))
	}
	spread(b, claims, func(ctx context.Context, i int) error {
		_, err := s.Client.PutClaim(ctx, api.Claim{Name: fmt.Sprint("arena-", i), Node: fmt.Sprint("node-", i%nodes), Service: "arena", Ports: []api.Port{{Name: "debug", Range: "tools"}}})
		return err
	})
	grant := func(g api.Grant) (writes, milliseconds float64) {
		g.Port, g.From, g.For = "debug", []api.Source{"198.51.100.7"}, api.Duration(time.Hour)
		before, began := s.Position(b).Revision, time.Now()
		_, err := s.Client.PutGrant(b.Context(), g)
		took := time.Since(began)
		must(b, err)
		return float64(s.Position(b).Revision - before), took.Seconds() * 1000
	}
	middle := func(samples []float64) float64 { return slices.Sorted(slices.Values(samples))[rounds/2] }
	for b.Loop() {
		writes, service, single := make([]float64, rounds), make([]float64, rounds), make([]float64, rounds)
		for i := range rounds {
			writes[i], service[i] = grant(api.Grant{Name: fmt.Sprint("service-", i), Service: "arena"})
			_, single[i] = grant(api.Grant{Name: fmt.Sprint("claim-", i), Claim: fmt.Sprint("arena-", i)})
		}
		b.ReportMetric(middle(writes), "writes")
		b.ReportMetric(middle(service), "ms")
		b.ReportMetric(middle(service)/middle(single), "x-one-claim")
	}
}
