//go:build e2e && linux

package grow_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

// BenchmarkTargetJoin times a new host from its command until it says that it is up, by when its
// rules are in the kernel and its two workloads have their ports. It compares a join as a node,
// and as the second server, with a single host's berth up. Each is the median of five. The target is within 3×.
func BenchmarkTargetJoin(b *testing.B) {
	for b.Loop() {
		s, hosts := newSite(b), 0
		took := map[string][]time.Duration{}
		start := func(kind, command string) *host {
			hosts++
			h := s.host(hosts)
			began := time.Now()
			for h.launch(command); !strings.Contains(h.berth.Output(), "Berth is up") && time.Since(began) < lab.Patience; {
				time.Sleep(time.Millisecond)
			}
			took[kind] = append(took[kind], time.Since(began))
			h.games()
			return h
		}
		for range 5 {
			start("single", "berth up -f berth.yaml").berth.Stop()
			first := start("first", "berth up -f berth.yaml --cluster")
			node := start("node", "berth up -f games.yaml --join "+first.invite("berth invite"))
			server := start("server", "berth up -f games.yaml --join "+first.invite("berth invite --as server"))
			for _, h := range []*host{node, server, first} {
				h.berth.Kill()
			}
		}
		for kind, all := range took {
			slices.Sort(all)
			b.ReportMetric(float64(all[2].Milliseconds()), kind+"-ms")
		}
		for _, kind := range []string{"node", "server"} {
			b.ReportMetric(float64(took[kind][2])/float64(took["single"][2]), kind+"-x-single")
		}
	}
}
