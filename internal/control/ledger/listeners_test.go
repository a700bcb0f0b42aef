package ledger

import (
	"net/netip"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

const toContainer = `{"targetAddress":"10.244.0.2"}`

// forwardingWorld has the range default, and lets workload tokens forward on n1.
func forwardingWorld(t *testing.T) *world {
	w := newWorld(t, "default=100-119")
	w.must(w.putNode(api.Node{Name: "n1", Address: netip.MustParseAddr("10.0.0.1"), ForwardTo: []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16")}}))
	return w
}

// listens has n1's agent report a program without a claim on a TCP port.
func (w *world) listens(number api.HostPort) {
	w.must(w.decide(func(b *Batch) Decision {
		return b.SetStatus("n1", func(s *api.NodeStatus) { s.Strangers.TCP = api.Spans{{First: number, Last: number}} })
	}).Err)
}

func TestAFixedNumberOnWhichAnotherProgramListensIsTaken(t *testing.T) {
	adapter := api.Token{Name: "sync", Role: api.RoleAdapter}
	for name, c := range map[string]struct {
		caller api.Token
		specs  []string
		taken  bool
	}{
		"a workload would open it":              {tenant("shop"), []string{"p,host=105"}, true},
		"a workload would take its callers":     {tenant("shop"), []string{"p,host=105", toContainer}, true},
		"a block has it":                        {tenant("shop"), []string{"p,host=103,count=4"}, true},
		"a port of both protocols has it":       {tenant("shop"), []string{`{"ports":[{"hostPort":105,"protocol":"tcp+udp"}]}`}, true},
		"the second port has it":                {tenant("shop"), []string{"a,host=100", "b,host=105"}, true},
		"an adapter would take its callers":     {adapter, []string{"p,host=105", toContainer}, true},
		"the other protocol is free":            {tenant("shop"), []string{"p,host=105,protocol=udp"}, false},
		"the next number is free":               {tenant("shop"), []string{"p,host=106"}, false},
		"an admin asks":                         {admin(), []string{"p,host=105", toContainer}, false},
		"an adapter claims for what it has run": {adapter, []string{"p,host=105"}, false},
		"an adapter observes it":                {adapter, []string{"p,host=105", `{"managedBy":"docker"}`}, false},
	} {
		t.Run(name, func(t *testing.T) {
			w := forwardingWorld(t)
			w.listens(105)
			err := w.put(c.caller, w.request("x", c.specs...)).Err
			if !c.taken {
				w.must(err)
				return
			}
			w.refused(err, api.CodePortTaken, "another program listens on 105/tcp")
			w.claim("100", "next", "p")
		})
	}
}

func TestAProgramThatOutlivedItsClaimGetsItsNumberBack(t *testing.T) {
	w := forwardingWorld(t)
	own := w.request("x", "p,host=105")
	w.must(w.put(tenant("shop"), own).Err)
	w.release("x")
	w.listens(105)
	w.refused(w.put(tenant("shop"), w.request("y", "p,host=105")).Err, api.CodePortTaken, "another program")
	w.refused(w.put(api.Token{Name: "other", Role: api.RoleWorkload}, own).Err, api.CodePortTaken, "another program")
	w.refused(w.put(tenant("shop"), w.request("x", "p,host=105", toContainer)).Err, api.CodePortTaken, "another program")
	w.must(w.put(tenant("shop"), own).Err)
	w.must(w.put(tenant("shop"), w.request("x", "p,host=105", `{"labels":{"renewed":"yes"}}`)).Err)
	w.refused(w.put(tenant("shop"), w.request("x", "p,host=105", toContainer)).Err, api.CodePortTaken, "another program")

	w.release("x")
	w.wait(2 * time.Minute)
	w.refused(w.put(tenant("shop"), own).Err, api.CodePortTaken, "another program")
}

func TestANumberThatWasClaimedOutsideEveryRangeIsNotForwardedLater(t *testing.T) {
	w := forwardingWorld(t)
	w.must(w.put(tenant("shop"), w.request("x", "p,host=5432")).Err)
	w.must(w.apply(api.Apply{Ranges: w.ranges("db=5432")}))
	w.refused(w.put(tenant("shop"), w.request("x", "p,host=5432", toContainer)).Err, api.CodePortTaken, "before it was in a range")
	w.must(w.put(admin(), w.request("x", "p,host=5432", toContainer)).Err)
	w.must(w.put(tenant("shop"), w.request("x", "p,host=5432", `{"targetAddress":"10.244.0.3"}`)).Err)
}

func TestARangeDoesNotLeaveANodeWhereItGuardsAListener(t *testing.T) {
	w := forwardingWorld(t)
	w.must(w.decide(func(b *Batch) Decision { return b.SetStatus("n1", func(s *api.NodeStatus) { s.Firewall = true }) }).Err)
	mistyped := api.Apply{Ranges: []api.Range{{Name: "default", Ports: api.Spans{{First: 100, Last: 119}}, Nodes: api.Labels{"pool": "gamez"}}}}
	w.listens(105)
	if err := w.apply(mistyped); api.CodeOf(err) != api.CodeRangeInUse {
		t.Errorf("got %v", err)
	}
	w.listens(500)
	w.must(w.apply(mistyped))
}
