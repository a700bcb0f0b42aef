//go:build e2e && linux

package bench_test

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// BenchmarkTargetHistory compares a server that keeps a history with one that
// keeps none, in durable claims of four ports that are each released again.
// Numbers cool down for no time, so the servers also archive the entries
// while they are measured. The target is a ratio of at least 0.9 for each.
func BenchmarkTargetHistory(b *testing.B) {
	const nodes = 1000
	for b.Loop() {
		var servers [2]server
		for i, keep := range []string{"720h", "0s"} {
			servers[i] = startServerWith(b, nodes, client.Config{}, "--data", b.TempDir(), "--history", keep).prepare(b)
			ranges, err := servers[i].Ranges(b.Context())
			must(b, err)
			for i := range ranges {
				ranges[i].Cooldown = new(api.Duration(0))
			}
			_, err = servers[i].Apply(b.Context(), api.Apply{Ranges: ranges})
			must(b, err)
		}
		// A sweep falls in whichever round is under way, so each server has several rounds in a row.
		const turns, inARow = 10, 4
		var claiming, releasing [2]time.Duration
		for turn := range turns + 1 {
			for k := range servers {
				i := (k + turn) % 2
				if turn == 1 {
					claiming[i], releasing[i] = 0, 0 // the first turn only warms up
				}
				for range inARow {
					claiming[i] += spread(b, perRound, servers[i].claims("arena-"))
					releasing[i] += spread(b, perRound, func(ctx context.Context, n int) error { return servers[i].Release(ctx, "arena-"+strconv.Itoa(n), "") })
				}
			}
		}
		for i, want := range []bool{true, false} {
			past, err := servers[i].History(b.Context(), api.HistoryFilter{Node: "node-1"})
			if err != nil || (len(past.Items) > turns*inARow) != want {
				b.Fatalf("server %d has %d entries: %v", i, len(past.Items), err)
			}
		}
		b.ReportMetric(turns*inARow*perRound/claiming[0].Seconds(), "claims/s")
		b.ReportMetric(claiming[1].Seconds()/claiming[0].Seconds(), "x-claims-without")
		b.ReportMetric(releasing[1].Seconds()/releasing[0].Seconds(), "x-releases-without")
	}
}
