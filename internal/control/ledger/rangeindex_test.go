package ledger

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
)

const ofDocker = `{"managedBy":"docker"}`

// newCurrentWorld has an agent on n1 that knows every kind of range.
func newCurrentWorld(t *testing.T) *world {
	w := newEnforcedWorld(t)
	w.setStatus(func(s *api.NodeStatus) { s.Protocol = api.ProtocolVersion })
	return w
}

func (w *world) inRanges(want, name string) {
	w.t.Helper()
	c, _ := w.state.Claim(name)
	var got []string
	for _, p := range c.Ports {
		got = append(got, p.Range)
	}
	if strings.Join(got, ",") != want {
		w.t.Fatalf("claim %s is in %q, want %s", name, got, want)
	}
}

func (w *world) says(cause api.Cause, text, name string) {
	w.t.Helper()
	c, _ := w.state.Claim(name)
	if e := w.state.ClaimEnforcement(c, w.confirmation()); e.Cause != cause || !strings.Contains(e.Reason, text) {
		w.t.Fatalf("claim %s has %+v, want %q with %q", name, e, cause, text)
	}
}

func TestRangesShareNumbersByProtocol(t *testing.T) {
	w := newCurrentWorld(t)
	w.define(`{"name":"game","ports":"200-300","protocol":"udp"}`, `{"name":"console","ports":"210","protocol":"tcp"}`)
	w.refused(w.redefine(`{"name":"third","ports":"210","protocol":"tcp"}`), api.CodeRangeOverlap, `"console"`)
	w.claim("210 210 250", "b", "x,host=210,protocol=udp", "y,host=210", "z,host=250,protocol=udp")
	w.inRanges("game,console,game", "b")
	w.says("", "", "b")
	w.refused(w.try("c", "x,range=game"), api.CodeInvalid, "give it protocol=udp")
	w.refused(w.try("c", "x,host=220,protocol=tcp+udp"), api.CodeInvalid, "for udp only")
	w.claim("220", "c", "x,host=220")
	w.says(api.CauseNoRange, `range "game" guards 220 only in udp`, "c")
	if in, outside := w.state.HeldNumbers("n1"); in != 3 || outside != 1 {
		t.Errorf("%d numbers are held in ranges and %d outside, want 3 and 1", in, outside)
	}
	w.refused(w.redefine(`{"name":"game","ports":"250","protocol":"tcp"}`), api.CodeRangeInUse, `claim "b"`)
	w.release("b")
	w.define(`{"name":"game","ports":"200","protocol":"udp"}`) // 220/tcp was never in it
}

func TestARangeNarrowsOnlyAroundItsClaims(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.claim("100", "a", "x")
	w.refused(w.redefine(`{"name":"default","ports":"100-109","protocol":"udp"}`), api.CodeRangeInUse, "change the protocol or network")
	w.refused(w.redefine(`{"name":"default","ports":"100-109","network":"10.0.0.0/8"}`), api.CodeRangeInUse, "change the protocol or network")
	w.define(`{"name":"default","ports":"100-109","protocol":"tcp"}`)
}

func TestBansFollowAProtocolIntoAnotherRange(t *testing.T) {
	w := newWorld(t, "game=100")
	w.ban("flood", "game", "192.0.2.1")
	banned := func() (ranges []string) {
		for _, b := range w.state.Bans(w.now) {
			ranges = append(ranges, b.Range)
		}
		return ranges
	}
	w.define(`{"name":"game","ports":"100","protocol":"udp"}`, `{"name":"console","ports":"100","protocol":"tcp"}`)
	if got := fmt.Sprint(banned()); got != "[game console]" {
		t.Fatalf("the bans are of %s", got)
	}
	w.define(`{"name":"console","ports":"100","protocol":"tcp","allow":["any"]}`)
	if got := fmt.Sprint(banned()); got != "[game console]" {
		t.Fatalf("after a change of sources, the bans are of %s", got)
	}
}

func TestAPortGetsAnAddressInItsRangesNetwork(t *testing.T) {
	w := newWorld(t)
	w.define(`{"name":"site","ports":"443","network":"192.0.2.1/32"}`, `{"name":"intranet","ports":"443","network":"192.0.2.2/32"}`, `{"name":"vpn","ports":"500","network":"100.64.0.0/10"}`)
	w.refused(w.try("v", "x,range=vpn"), api.CodeInvalid, "give the port a hostAddress")
	w.refused(w.try("v", `{"ports":[{"range":"vpn","hostAddress":"10.0.0.1"}]}`), api.CodeInvalid, "outside the network")
	restore := w.backUp()
	var held []api.Claim
	for i, name := range []string{"site", "intranet"} {
		owner := api.Token{Name: name, Role: api.RoleWorkload}
		for range 2 { // a repeat gets the same
			d := w.put(owner, w.request(name, "x,range="+name, `{"avoid":"`+strings.Repeat("443", i)+`"}`))
			if w.must(d.Err); d.Claim.Ports[0].HostAddress != netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)}) {
				t.Fatalf("got %+v", d.Claim)
			}
		}
		c, _ := w.state.Claim(name)
		held = append(held, c)
	}
	w.release("site")
	w.refused(w.try("everywhere", "x,host=443"), api.CodePortTaken, `claim "intranet"`)
	restore()
	w.must(w.steps(func() Step { return w.state.AdapterReport("n1", held, w.now) }))
	w.live("intranet@443", "site@443")
}

func TestAContainersOtherPorts(t *testing.T) {
	w := newCurrentWorld(t)
	w.define(`{"name":"rest","ports":"other","managedBy":"docker"}`, `{"name":"game","ports":"200","protocol":"udp"}`)
	c := w.claim("105 200 5432", "box", "x,host=105", "y,host=200", "z,host=5432", ofDocker)
	w.inRanges("default,rest,rest", "box")
	w.says("", "", "box")
	w.claim("5433", "program", "x,host=5433")
	w.says(api.CauseNoRange, "no range", "program")
	w.refused(w.try("dynamic", "x,range=rest"), api.CodeInvalid, "docker picks")
	if u := w.state.Usage("n1")[2]; u.Size != 0 || u.Used != 2 || u.Free != 0 {
		t.Errorf("the usage is %+v", u)
	}
	w.refused(w.grant(api.Token{Name: "door", Role: api.RoleAccess, Ranges: []string{"default", "game"}}, "box", "192.0.2.1"), api.CodeForbidden, "range")
	w.must(w.grant(admin(), "box", "192.0.2.1"))
	w.release("box")
	c.UID = ""
	w.must(w.put(admin(), c).Err) // a reply may be sent again
}

func TestOwnSourcesStayWithinWhatTheRangePermits(t *testing.T) {
	w := newCurrentWorld(t)
	w.define(`{"name":"tools","ports":"200-399","allow":["10.1.0.0/16"]}`)
	w.claim("200", "b", "x,range=tools,allow=10.1.2.0/24")
	w.refused(w.try("c", "x,range=tools,allow=10.0.0.0/8"), api.CodeInvalid, "too wide")
	w.refused(w.try("c", "x,range=tools,allow=office"), api.CodeInvalid, `no source "office"`)
	w.refused(w.try("c", "x,host=50,allow=none"), api.CodeInvalid, "in no range")
	w.claim("201", "box", "x,host=201,allow=any", ofDocker)
	w.says(api.CauseNotPermitted, "too wide", "box")

	tenant := api.Token{Name: "tenant", Role: api.RoleWorkload}
	ask := func(name string, list int) error {
		return w.put(tenant, w.request(name, fmt.Sprintf("x,range=tools,allow=10.1.0.%d", list))).Err
	}
	for i := range maxSourceLists {
		w.must(ask(fmt.Sprint("t", i), i))
	}
	w.refused(ask("more", 200), api.CodeQuotaExceeded, "different lists")
	w.must(ask("same", 0))
	w.release("t1")
	w.must(ask("more", 200))
}
