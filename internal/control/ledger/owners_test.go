package ledger

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

func tenant(name string) api.Token { return api.Token{Name: name, Role: api.RoleWorkload} }

// newSharedWorld lets workload tokens forward into 10.244.0.0/16 on both nodes.
func newSharedWorld(t *testing.T) *world {
	w := newWorld(t, "default=7000-7999")
	for _, n := range w.state.Nodes() {
		n.ForwardTo = []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16")}
		w.must(w.putNode(n))
	}
	return w
}

func (w *world) forwarding(name, address string, more ...string) api.Claim {
	return w.request(name, append(more, "p", fmt.Sprintf(`{"targetAddress":%q}`, address))...)
}

func TestATokenMayNotLeadToAnotherOwnersAddress(t *testing.T) {
	const taken = "another token's claim leads there"
	w := newSharedWorld(t)
	w.must(w.put(tenant("a"), w.forwarding("a1", "10.244.0.2")).Err)
	w.must(w.put(tenant("a"), w.forwarding("a2", "10.244.0.2")).Err)
	w.must(w.try("pod", "p,host=7900", `{"managedBy":"agones","targetAddress":"10.244.0.3"}`))

	w.refused(w.put(tenant("b"), w.forwarding("b1", "10.244.0.2")).Err, api.CodeForbidden, taken)
	w.refused(w.put(tenant("b"), w.forwarding("b1", "::ffff:10.244.0.2")).Err, api.CodeForbidden, taken)
	w.refused(w.put(tenant("b"), w.forwarding("b1", "10.244.0.3")).Err, api.CodeForbidden, taken)
	w.refused(w.put(tenant("b"), w.request("b1", `{"ports":[{"hostAddress":"10.244.0.2"}]}`)).Err, api.CodeForbidden, taken)
	w.must(w.put(tenant("b"), w.forwarding("b1", "10.244.0.4")).Err)
	w.refused(w.put(tenant("b"), w.forwarding("b1", "10.244.0.2")).Err, api.CodeForbidden, taken)
	w.must(w.put(tenant("b"), w.forwarding("elsewhere", "10.244.0.2", `{"node":"n2"}`)).Err)

	w.state = w.reloaded()
	w.release("a1")
	w.refused(w.put(tenant("b"), w.forwarding("b1", "10.244.0.2")).Err, api.CodeForbidden, taken)
	w.release("a2")
	w.must(w.put(tenant("b"), w.forwarding("b1", "10.244.0.2")).Err)
	w.must(w.put(tenant("a"), w.forwarding("a1", "10.244.0.4")).Err)
}

func TestOfTwoOwnersRacingForAnAddressOneWins(t *testing.T) {
	for _, exists := range []bool{false, true} {
		for _, sameBatch := range []bool{false, true} {
			w := newSharedWorld(t)
			if exists {
				w.must(w.put(tenant("a"), w.forwarding("a", "10.244.0.10")).Err)
				w.must(w.put(tenant("b"), w.forwarding("b", "10.244.0.11")).Err)
			}
			batches := []*Batch{w.state.NewBatch(w.now), w.state.NewBatch(w.now)}
			if sameBatch {
				batches = batches[:1]
			}
			for i, owner := range []string{"a", "b"} {
				batches[i%len(batches)].Claim(tenant(owner), w.forwarding(owner, "10.244.0.2"), w.uid())
			}
			for _, b := range batches {
				w.commit(b.Conditions(), b.Parts()...)
			}
			a, _ := w.state.Claim("a")
			b, _ := w.state.Claim("b")
			if a.TargetAddress.String() != "10.244.0.2" || b.TargetAddress == a.TargetAddress {
				t.Errorf("exists %t, same batch %t: a leads to %s, and b to %s", exists, sameBatch, a.TargetAddress, b.TargetAddress)
			}
		}
	}
}

func TestATokenForwardsOnlyWhereItAndTheNodeAllow(t *testing.T) {
	w, limited := newSharedWorld(t), tenant("a")
	limited.ForwardTo = []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24"), netip.MustParsePrefix("192.168.0.0/16")}
	w.refused(w.put(limited, w.forwarding("a", "10.244.0.2")).Err, api.CodeForbidden, "limited to forwarding")
	w.refused(w.put(limited, w.request("a", `{"ports":[{"hostAddress":"10.244.0.2"}]}`)).Err, api.CodeForbidden, "limited to forwarding")
	w.refused(w.put(limited, w.forwarding("a", "192.168.0.2")).Err, api.CodeForbidden, "forwardTo networks of node")
	w.must(w.put(limited, w.forwarding("a", "10.244.1.2")).Err)
	w.refused(w.put(limited, w.forwarding("a", "10.244.0.2")).Err, api.CodeForbidden, "limited to forwarding")
}

func TestANumberReturnsToANameOnlyForTheSameOwner(t *testing.T) {
	w := newSharedWorld(t)
	for i, step := range []struct{ owner, want string }{{"a", "7000"}, {"b", "7001"}, {"a", "7000"}, {"b", "7001"}} {
		if got := numbers(w.put(tenant(step.owner), w.request("job", "p")).Claim); got != step.want {
			t.Errorf("step %d: %s got %s, want %s", i, step.owner, got, step.want)
		}
		w.release("job")
		w.state = w.reloaded()
	}
}

func (w *world) weighing(name string, bytes int, more ...string) api.Claim {
	return w.request(name, append(more, "p", fmt.Sprintf(`{"labels":{"k":%q}}`, strings.Repeat("x", bytes)))...)
}

func TestAQuotaStopsGrowthAndNothingElse(t *testing.T) {
	w, roomy, tight := newSharedWorld(t), tenant("a"), tenant("a")
	roomy.QuotaMiB, tight.QuotaMiB = 2, 1
	b := w.state.NewBatch(w.now)
	for i := range 4 {
		w.must(b.Claim(roomy, w.weighing(fmt.Sprint("c", i), 60000), w.uid()).Err)
	}
	w.commit(b.Conditions(), b.Parts()...)
	made := 4
	for ; made < 100 && w.put(roomy, w.weighing(fmt.Sprint("c", made), 60000)).Err == nil; made++ {
	}
	if made != 34 {
		t.Fatalf("2 MiB held %d claims of 60 kB", made)
	}
	w.state = w.reloaded()
	w.refused(w.put(roomy, w.weighing("more", 60000)).Err, api.CodeQuotaExceeded, "quota of 2 MiB")
	w.must(w.put(tenant("b"), w.weighing("others", 60000)).Err)
	w.release("c1")
	w.must(w.put(roomy, w.weighing("more", 60000)).Err)

	// The token is replaced by one whose quota is far below what it has stored.
	w.refused(w.put(tight, w.weighing("small", 0)).Err, api.CodeQuotaExceeded, "quota of 1 MiB")
	w.refused(w.put(tight, w.weighing("c0", 60001)).Err, api.CodeQuotaExceeded, "quota of 1 MiB")
	w.must(w.put(tight, w.weighing("c0", 60000, `{"ready":false,"targetAddress":"10.244.0.2"}`)).Err)
	w.must(w.put(tight, w.weighing("c0", 10)).Err)
	w.must(w.decide(func(b *Batch) Decision { return b.Release(tight, "c0", "") }).Err)
}

func TestOneBatchCannotPassAQuotaAndARefusalTakesNoNumber(t *testing.T) {
	w, tight := newSharedWorld(t), tenant("a")
	tight.QuotaMiB = 1
	for i := range 16 {
		w.must(w.put(tight, w.weighing(fmt.Sprint("c", i), 60000)).Err)
	}
	b := w.state.NewBatch(w.now)
	w.must(b.Claim(tight, w.weighing("fits", 60000), w.uid()).Err)
	w.refused(b.Claim(tight, w.weighing("over", 60000), w.uid()).Err, api.CodeQuotaExceeded, "quota")
	if got := numbers(b.Claim(admin(), w.request("next", "p"), w.uid()).Claim); got != "7017" {
		t.Errorf("the next claim got %s", got)
	}
}

func TestReleasesThatAreCoolingDownHaveALimitToo(t *testing.T) {
	w, tight := newSharedWorld(t), tenant("a")
	tight.QuotaMiB = 1
	var ports []string
	for i := range api.MaxClaimPorts {
		ports = append(ports, fmt.Sprintf("p%062d", i))
	}
	var err error
	for i := 0; i < 100 && err == nil; i++ {
		err = w.put(tight, w.request("wide", ports...)).Err
		w.release("wide")
	}
	w.refused(err, api.CodeQuotaExceeded, "cooling down")
	w.wait(2 * time.Minute)
	w.must(w.put(tight, w.request("wide", ports...)).Err)
}

func TestANodeTokenReleasesOnlyOnItsOwnNode(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.claim("100", "near", "x")
	w.claim("100", "far", "x", `{"node":"n2"}`)
	release := func(name string) error {
		return w.decide(func(b *Batch) Decision {
			return b.Release(api.Token{Name: "n1", Role: api.RoleNode, Nodes: []string{"n1"}}, name, "")
		}).Err
	}
	w.refused(release("far"), api.CodeForbidden, "another token")
	w.must(release("near"))
	w.live("far@100")
}

func TestATokenMayNotForwardToItsNodesPublicAddress(t *testing.T) {
	w := newSharedWorld(t)
	n, _ := w.state.Node("n1")
	n.PublicAddress = netip.MustParseAddr("10.244.0.1")
	w.must(w.putNode(n))
	w.refused(w.put(tenant("a"), w.forwarding("a", "10.244.0.1")).Err, api.CodeForbidden, "not to the node itself")
	w.must(w.put(tenant("a"), w.forwarding("a", "10.244.0.2")).Err)
}

func TestReleasesOfUnknownClaimsCountAgainstTheirSenderAlone(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.commit(nil, w.state.BeginTimeline("start", w.revision, "", w.now))
	release := func(caller api.Token) Decision {
		uid := w.uid()
		return w.decide(func(b *Batch) Decision { return b.Release(caller, "x", uid) })
	}
	flooder := tenant("flooder")
	flooder.QuotaMiB = 1
	var err error
	for i := 0; err == nil && i < 1<<20/recordOverhead; i++ {
		err = release(flooder).Err
	}
	w.refused(err, api.CodeQuotaExceeded, "claims that this cluster does not know")
	if d := release(tenant("other")); d.Err != nil || !d.Writes {
		t.Errorf("another owner's release gave %+v", d)
	}
	w.wait(reportWindow)
	w.commit(nil, w.state.BeginTimeline("restart", w.revision, "", w.now))
	w.must(release(flooder).Err)
}
