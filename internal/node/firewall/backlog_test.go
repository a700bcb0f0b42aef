package firewall

import (
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/berth/berth/api"
)

func mediaRules(claims ...api.Claim) *Rules {
	r := NewRules(api.Node{Address: ip("10.1.0.1")}, []api.Range{{Name: "media", Ports: api.Spans{{First: 1, Last: api.MaxPort}}, Allow: []api.Source{"any"}}}, nil)
	r.Update(nil, claims)
	return r
}

func block(name, target string, first api.HostPort, count int, targetPort api.TargetPort) api.Claim {
	c := api.Claim{Name: name, Ports: []api.Port{{Protocol: api.UDP, HostPort: first, Count: count, TargetPort: targetPort}}}
	if target != "" {
		c.TargetAddress = ip(target)
	}
	return c
}

func verdictAt(r *Rules, port api.HostPort) Verdict {
	return r.Verdict(Packet{Source: ip("192.0.2.9"), Protocol: api.UDP, Port: port})
}

func TestABlockTakesFewEntriesAndExactlyItsNumbers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		first := rapid.IntRange(1, api.MaxPort).Draw(t, "first")
		c := block("a", "10.244.0.2", api.HostPort(first), rapid.IntRange(1, api.MaxPort-first+1).Draw(t, "count"), 0)
		r, span := mediaRules(c), c.Ports[0].Span()
		if n := len(r.Entries()); n > 7*200 {
			t.Fatalf("%s takes %d entries", span, n)
		}
		other := api.HostPort(rapid.IntRange(1, api.MaxPort).Draw(t, "port"))
		for _, port := range []api.HostPort{max(span.First-1, 1), span.First, other, span.Last, min(span.Last+1, api.MaxPort)} {
			if v := verdictAt(r, port); v.Allowed != span.Contains(port) || v.Allowed && api.HostPort(v.Forward.Port()) != port {
				t.Fatalf("with %s claimed, port %d is %s", span, port, v)
			}
		}
	})
}

func TestARenewalIsNoChange(t *testing.T) {
	c := block("a", "10.244.0.2", 10000, 200, 80)
	r := mediaRules(c)
	c.Labels, c.Ready = api.Labels{"round": "2"}, new(false)
	numberless := api.Claim{Name: "b", Ports: []api.Port{{Policy: api.PolicyNone, TargetPort: 80}}}
	if changed := new(Backlog).changed(r, demandsAfter(nil, []api.Claim{c, numberless})); len(changed) > 0 {
		t.Errorf("these count as changed: %v", changed)
	}
}

func TestAReleaseOvertakesALargeClaim(t *testing.T) {
	small, large := block("small", "", 7000, 1, 0), block("large", "10.244.0.2", 10000, 20000, 30001)
	r, b := mediaRules(small), new(Backlog)
	r.apply(b.admit(r, demandsAfter(nil, []api.Claim{large}), SliceWeight))
	if n := len(r.apply(b.next(r, SliceWeight)).Add); n == 0 || n > 2*SliceWeight {
		t.Errorf("a slice has %d entries", n)
	}
	r.apply(b.admit(r, demandsAfter([]api.Claim{small}, nil), LightWeight))
	if v := verdictAt(r, 7000); v.Allowed || b.Empty() {
		t.Errorf("the released port is %s, and the backlog's emptiness is %v", v, b.Empty())
	}
}

func TestALargeBlockClosesInItsFirstSlice(t *testing.T) {
	large := block("large", "10.244.0.2", 10000, 20000, 30001)
	r, b := mediaRules(large), new(Backlog)
	r.apply(b.admit(r, demandsAfter([]api.Claim{large}, []api.Claim{block("other", "10.244.0.3", 40000, 5000, 1)}), LightWeight))
	r.apply(b.next(r, SliceWeight))
	for port := range numbers(large.Ports[0].Span()) {
		if v := verdictAt(r, api.HostPort(port)); v.Allowed {
			t.Fatalf("port %d is %s", port, v)
		}
	}
}

// Three claims take turns at the same numbers, with slices written in between.
func TestQueuedChangesNeverLeadToTheWrongHolder(t *testing.T) {
	targets := map[string]string{"a": "10.244.0.2", "b": "10.244.0.3", "c": ""}
	rapid.Check(t, func(t *rapid.T) {
		r, b := mediaRules(), new(Backlog)
		var holder []api.Claim
		write := func(e edits) {
			r.apply(e)
			for port := api.HostPort(1000); port < 1400; port += 7 {
				open, isOpen := r.findAtHost(KindOpen, Packet{Destination: ip("10.1.0.1"), Protocol: api.UDP, Port: port})
				if v := verdictAt(r, port); isOpen && (v.Claim != open.claim || v.Forward.IsValid() != (targets[open.claim] != "")) {
					t.Fatalf("port %d is open for %q, and %s", port, open.claim, v)
				}
			}
		}
		for range rapid.IntRange(1, 12).Draw(t, "changes") {
			name := rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "name")
			next := []api.Claim{block(name, targets[name], api.HostPort(rapid.IntRange(1000, 1100).Draw(t, "first")),
				rapid.SampledFrom([]int{1, 10, 300}).Draw(t, "count"), rapid.SampledFrom([]api.TargetPort{0, 80}).Draw(t, "target port"))}
			write(b.admit(r, b.changed(r, demandsAfter(holder, next)), rapid.SampledFrom([]int{LightWeight, SliceWeight}).Draw(t, "limit")))
			holder = next
			for range rapid.IntRange(0, 4).Draw(t, "slices") {
				write(b.next(r, 100))
			}
		}
		for !b.Empty() {
			write(b.next(r, 100))
		}
		if change := r.Diff(mediaRules(holder...)); !change.Empty() || !slices.Equal(slices.Collect(maps.Keys(r.claims)), []string{holder[0].Name}) {
			t.Fatalf("the end differs from a fresh start by %+v, with claims %v", change, r.claims)
		}
	})
}
