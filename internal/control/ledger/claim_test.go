package ledger

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

func TestABlockIsOneRunOrNothing(t *testing.T) {
	w := newWorld(t, "default=100-129")
	w.claim("110 120", "pegs", "a,host=110", "b,host=120")
	w.refused(w.try("wide", "one", "block,count=11"), api.CodeRangeExhausted, "no 11 free numbers in a row (the longest run is 10)")
	w.live("pegs@110 120")
	w.release("pegs")
	w.claim("111 100-110", "wide", "one", "block,count=11")
}

func TestAFixedNumberInsideAHeldBlockNamesTheHolder(t *testing.T) {
	w := newWorld(t, "media=21000-21999")
	w.claim("21100-21299", "relay", "rtp,host=21100,count=200")
	w.refused(w.try("late", "x,host=21150"), api.CodePortTaken, `held by claim "relay" (port "rtp", 21100-21299)`)
}

func TestSmallRanges(t *testing.T) {
	w := newWorld(t, "two=100-101", "one=200")
	w.claim("100 101", "a", "x,range=two", "y,range=two")
	w.claim("200", "b", "x,range=one")
	w.refused(w.try("c", "x,range=one"), api.CodeRangeExhausted, "berth claims --range one --node n1")
	w.claim("200", "c", "x,range=one", `{"node":"n2"}`)
}

func TestProtocolsAreSeparateSpaces(t *testing.T) {
	w := newWorld(t, "default=100-102")
	w.claim("53", "tcp", "dns,host=53")
	w.claim("53", "udp", "dns,host=53,protocol=udp")
	w.refused(w.try("both", "dns,host=53,protocol=tcp+udp"), api.CodePortTaken, "53/tcp+udp")
	w.claim("100 101", "mixed", "a,host=100", "b,host=101,protocol=udp")
	w.claim("102", "both", "x,protocol=tcp+udp")
	w.refused(w.try("self", "a,host=9", "b,host=9"), api.CodeInvalid, "use an alias")
}

func TestCooldown(t *testing.T) {
	w := newWorld(t, "default=100-103")
	w.claim("100", "a", "x")
	w.claim("101", "b", "x")
	w.claim("102", "c", "x")
	w.release("c")
	w.release("a")
	w.release("b")
	w.claim("103", "d", "x") // not a cooling number
	w.claim("101", "b", "x") // its own again
	w.claim("102", "e", "x") // nothing else fits, so the oldest
	w.claim("100", "c", "x") // its own has gone to another
	w.release("c")
	w.release("d")
	if ports, _ := w.state.NodePorts("n1", w.now); len(ports.Cooling) != 2 || ports.Cooling[0].Claim != "c" || len(ports.Held) != 2 {
		t.Errorf("the node's ports are %+v", ports)
	}
	w.wait(time.Minute)
	if len(w.state.releases) != 0 {
		t.Errorf("%d releases outlive their cooldown", len(w.state.releases))
	}
	w.claim("100", "d", "x")
}

func TestGettingANumberBackDoesNotBlockABlock(t *testing.T) {
	w := newWorld(t, "default=100-104")
	w.claim("102", "a", "x,host=102")
	w.release("a")
	w.claim("104 100-103", "a", "x", "block,count=4")
}

func TestALateReleaseSparesTheSuccessor(t *testing.T) {
	w := newWorld(t, "default=100-109")
	first := w.claim("100", "a", "x")
	w.release("a")
	w.refused(w.put(admin(), first).Err, api.CodeClaimConflict, "has been released")
	w.claim("100", "a", "x")
	w.must(w.decide(func(b *Batch) Decision { return b.Release(admin(), "a", first.UID) }).Err)
	w.refused(w.put(admin(), first).Err, api.CodeClaimConflict, "now another claim's")
	w.live("a@100")
}

func TestRepeatingAClaim(t *testing.T) {
	w := newWorld(t, "default=100-109", "other=200-209")
	first := w.claim("100 205", "a", "x", "y,host=205")
	for _, again := range []api.Claim{first, w.request("a", "y,host=205,range=other", "x")} {
		if d := w.put(admin(), again); d.Err != nil || d.Writes || d.Created || d.Claim.UID != first.UID {
			t.Errorf("a repeat gave %+v", d)
		}
	}
	w.claim("100 205", "a", "x", "y,host=205", `{"ready":false,"labels":{"k":"v"},"targetAddress":"10.9.0.1"}`)
	if c, _ := w.state.Claim("a"); c.IsReady() || c.Labels["k"] != "v" || !c.Forwarded() || c.UID != first.UID {
		t.Errorf("the update gave %+v", c)
	}
	for _, specs := range [][]string{
		{"x"}, {"x,range=other", "y,host=205"}, {"x,protocol=udp", "y,host=205"}, {"x,alias=z", "y,host=205"}, {"x", "y,host=206"}, {"x", "y,range=other"},
		{"x", "z,host=205"}, {"x", "y,host=205", `{"node":"n2"}`}, {"x", "y,host=205", `{"service":"s"}`}, {"x", "y,host=205", `{"ttl":"5s"}`},
		{"x", "y,host=205", `{"process":{"pid":7}}`},
	} {
		w.refused(w.try("a", specs...), api.CodeClaimConflict, "berth release a")
	}
}

func TestWhichRangeAPortIsIn(t *testing.T) {
	w := newWorld(t, "game=100-109")
	w.must(w.apply(api.Apply{Ranges: []api.Range{
		{Name: "edge", Ports: api.Spans{{First: 300, Last: 309}}, Nodes: api.Labels{"pool": "edge"}},
		{Name: "theirs", Ports: api.Spans{{First: 400, Last: 409}}, ManagedBy: api.ManagedByAgones},
	}}))
	w.refused(w.try("a", "x"), api.CodeRangeUnknown, `no range "default"; the ranges are edge, game, theirs`)
	w.refused(w.try("a", "x,range=edge"), api.CodeRangeUnknown, "pool=edge")
	w.refused(w.try("a", "x,range=game,host=200"), api.CodeInvalid, "outside range")
	w.refused(w.try("a", "x,host=105,count=10"), api.CodeInvalid, "only partly")
	w.refused(w.try("a", "x,range=theirs"), api.CodeInvalid, "agones picks")
	w.refused(w.try("a", "x,host=400"), api.CodeInvalid, "agones picks")
	w.refused(w.try("a", "x,host=200", `{"targetAddress":"10.9.0.1"}`), api.CodeInvalid, "will not forward")
	w.refused(w.try("a", "x,range=game", `{"node":"n9"}`), api.CodeNodeUnknown, "berth nodes add n9")

	c := w.claim("105 200 300", "a", "in,host=105", "out,host=200", "elsewhere,host=300")
	if c.Ports[0].Range != "game" || c.Ports[1].Range != "" || c.Ports[2].Range != "" {
		t.Errorf("the ports are %+v", c.Ports)
	}
	w.refused(w.try("a", "in,host=105", "out,host=200", "elsewhere,host=300", `{"targetAddress":"10.9.0.1"}`), api.CodeInvalid, "will not forward")
	w.must(w.apply(api.Apply{Ranges: w.ranges("late=200-209")}))
	if c, _ = w.state.Claim("a"); c.Ports[1].Range != "late" {
		t.Errorf("a new range did not adopt the fixed number: %+v", c.Ports[1])
	}
}

func TestStrangersAreSkipped(t *testing.T) {
	w := newWorld(t, "default=100-102")
	w.decide(func(b *Batch) Decision {
		return b.SetStatus("n1", func(s *api.NodeStatus) { s.Strangers.TCP = api.Spans{{First: 100, Last: 100}} })
	})
	w.claim("102 100", "a", "x", "y,protocol=udp", `{"avoid":"101"}`)
	w.claim("101", "b", "x")
	w.refused(w.try("c", "x"), api.CodeRangeExhausted, "skipping 100")
	w.claim("100", "c", "x,host=100") // the listener may be the claimant's own
}

func TestObservedClaimsAreFlaggedNotRefused(t *testing.T) {
	w := newWorld(t, "default=100-101")
	w.claim("100", "mine", "x")
	if c := w.claim("100", "theirs", "x,host=100", `{"managedBy":"nomad","targetAddress":"10.9.0.1"}`); !slices.Equal(c.Overlaps, []string{"mine"}) || c.Forwarded() {
		t.Errorf("the observed claim is %+v", c)
	}
	if c, _ := w.state.Claim("mine"); !slices.Equal(c.Overlaps, []string{"theirs"}) {
		t.Errorf("the other claim's overlaps are %v", c.Overlaps)
	}
	w.release("mine")
	w.refused(w.try("next", "x,host=100"), api.CodePortTaken, `"theirs"`)
	w.release("theirs")
	w.claim("100", "next", "x,host=100")
}

func TestOnlyALeaseThatWasNotRenewedExpires(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.claim("100", "brief", "x", `{"ttl":"10s"}`)
	w.claim("101", "lasting", "x")
	first := slices.Collect(w.state.Leases())
	w.claim("100", "brief", "x", `{"ttl":"10s"}`)
	w.decide(func(b *Batch) Decision { return b.Expire(first[0]) })
	w.live("brief@100", "lasting@101")
	for _, renewed := range slices.Collect(w.state.Leases()) {
		w.decide(func(b *Batch) Decision { return b.Expire(renewed) })
	}
	w.live("lasting@101")
}

func TestWhatAWorkloadTokenMayAsk(t *testing.T) {
	w := newWorld(t, "default=100-109", "other=200-209")
	w.must(w.putNode(api.Node{Name: "n1", Address: netip.MustParseAddr("10.9.0.1"), ForwardTo: []netip.Prefix{netip.MustParsePrefix("10.9.0.0/24")}}))
	token := api.Token{Name: "w", Role: api.RoleWorkload, Nodes: []string{"n1"}, Ranges: []string{"default"}, Services: []string{"s"}}
	for text, specs := range map[string][]string{
		"limited to the nodes":       {"x", `{"node":"n2"}`},
		"limited to the services":    {"x", `{"service":"t"}`},
		`port "a": token "w" is lim`: {"a,range=other"},
		`port "b": token "w" is lim`: {"b,host=205"},
		`port "c": token "w" is lim`: {"c,host=22"},
		"observed":                   {"x,host=100", `{"managedBy":"nomad"}`},
		"10.8.0.1 is not allowed":    {"x", `{"targetAddress":"10.8.0.1"}`},
		"10.9.0.1 is not allowed":    {"x,target=22", `{"targetAddress":"10.9.0.1"}`},
		"10.8.0.2 is not allowed":    {`{"targetAddress":"10.8.0.2","ports":[{"policy":"none","targetPort":80}]}`},
		"neither an address of node": {`{"ports":[{"hostAddress":"10.8.0.1"}]}`},
		"may not set twinPort":       {`{"ports":[{"twinPort":22}]}`},
	} {
		w.refused(w.put(token, w.request("a", specs...)).Err, api.CodeForbidden, text)
	}
	w.must(w.put(token, w.request("a", "x", `{"service":"s","targetAddress":"10.9.0.7"}`)).Err)
	w.refused(w.put(token, w.request("a", "x", `{"service":"s","targetAddress":"10.8.0.1"}`)).Err, api.CodeForbidden, "not allowed")
}

// TestStaleServersCannotBothWin decides twice from one state, as two servers
// would, and commits both.
func TestStaleServersCannotBothWin(t *testing.T) {
	for name, second := range map[string][]string{"one number": {"b", "x"}, "one name on two nodes": {"a", "x", `{"node":"n2"}`}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "default=100-109")
			stale := w.reloaded().NewBatch(w.now)
			w.must(stale.Claim(admin(), w.request(second[0], second[1:]...), "stale").Err)
			w.claim("100", "a", "x")
			if w.commit(stale.Conditions(), stale.Parts()...)[0] {
				t.Error("the stale decision was committed")
			}
		})
	}
}

func TestAWholeBatchOutdatesDecisionsOnItsNodes(t *testing.T) {
	w := newWorld(t, "default=100-109")
	stale, alone := w.reloaded().NewBatch(w.now), w.state.NewBatch(w.now)
	w.must(stale.Claim(admin(), w.request("b", "x"), "stale").Err)
	w.must(alone.Claim(admin(), w.request("a", "x"), w.uid()).Err)
	w.must(alone.Claim(admin(), w.request("c", "x", `{"node":"n2"}`), w.uid()).Err)
	if writes := alone.Whole().Writes; len(writes) != 3 {
		t.Errorf("two claims and one version key took the writes %v", writes)
	}
	w.commit(nil, alone.Whole())
	if w.commit(stale.Conditions(), stale.Parts()...)[0] {
		t.Error("the stale decision was committed")
	}
	w.claim("101", "b", "x")
	if nodes := w.state.Nodes(); len(nodes) != 2 {
		t.Errorf("the version key of all nodes is listed among them: %v", nodes)
	}
}

func TestARepeatMayChangeNoSettingOfAPort(t *testing.T) {
	w := newWorld(t, "default=100-109")
	withPort := func(setting string) string {
		return `{"targetAddress":"10.9.0.1","ports":[{"name":"x"` + setting + `}]}`
	}
	w.claim("100", "a", withPort(""))
	for _, setting := range []string{`"targetPort":80`, `"expose":true`, `"twinPort":22`, `"servicePort":80`, `"count":2`, `"hostAddress":"10.0.0.7"`} {
		t.Run(setting, func(t *testing.T) {
			w.t = t
			w.refused(w.try("a", withPort(","+setting)), api.CodeClaimConflict, `port "x" was claimed with other settings`)
		})
	}
}
