package verify_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/servertest"
	"github.com/berth/berth/internal/verify"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func ip(text string) netip.Addr { return netip.MustParseAddr(text) }

func TestExpectationsAgreeWithExplainAndSurviveAFile(t *testing.T) {
	s := servertest.Start(t)
	s.AddRange(t, "tools", "7100-7119", "10.1.0.0/24")
	_, err := s.Client.PutRange(t.Context(), api.Range{Name: "storage", Ports: api.Spans{{First: 8000, Last: 8009}}, ManagedBy: api.ManagedByNomad, Network: netip.MustParsePrefix("10.5.0.0/24")})
	must(t, err)
	s.AddNode(t, "n1", "10.0.0.1")
	_, err = s.Client.PutClaim(t.Context(), api.Claim{Name: "a", Node: "n1", Ports: []api.Port{
		{HostPort: 7100, Count: 5}, {HostPort: 7106, Protocol: api.UDP}, {HostPort: 7110, HostAddress: ip("10.0.0.7")}, {HostPort: 22},
	}})
	must(t, err)
	e, err := verify.Expect(t.Context(), s.Client, verify.Scope{From: ip("10.1.0.7")})
	must(t, err)
	checked := 0
	for _, check := range e.Targets[0].Checks {
		for _, span := range check.Ports {
			for port := span.First; port <= span.Last; port++ {
				explained, err := s.Client.Explain(t.Context(), api.Question{Node: "n1", Port: port, Protocol: api.TCP, From: e.From})
				must(t, err)
				if explained.Verdict.Allowed != (check.Expect == verify.Allow) {
					t.Errorf("%d should be %s, but explain says %s", port, check.Expect, explained.Why)
				}
				checked++
			}
		}
	}
	if checked != 20 {
		t.Errorf("%d ports are checked, want those of tools", checked)
	}
	for _, gap := range []string{"8000-8009 tcp not guarded at 10.0.0.1", "7100-7119,8000-8009 udp", "7110 tcp claimed at 10.0.0.7", "22 tcp claimed, but in no range"} {
		if got := fmt.Sprint(e.Untested); !strings.Contains(got, gap) {
			t.Errorf("the untested lack %q: %s", gap, got)
		}
	}
	data, err := json.Marshal(e)
	must(t, err)
	read, err := verify.Read("f.json", bytes.NewReader(data))
	if err != nil || !reflect.DeepEqual(read, e) {
		t.Errorf("wrote %v, and read %v: %v", e, read, err)
	}

	t.Log("a range that is held back should still drop")
	s.Heartbeat(t, "n1", api.Heartbeat{AgentStatus: api.AgentStatus{Firewall: true, HeldBack: []string{"tools"}}})
	e, err = verify.Expect(t.Context(), s.Client, verify.Scope{From: ip("192.0.2.1"), Addresses: map[string][]netip.Addr{"n1": {ip("10.0.0.1"), ip("10.5.0.1")}}})
	must(t, err)
	if got := fmt.Sprint(e.Targets); strings.Contains(got, " allowed") || !strings.Contains(got, "back") || !strings.Contains(got, "{8000-8009 dropped") {
		t.Errorf("expects %s", got)
	}
}

func TestAPortThatTwoNodesHaveAtOneAddressIsNotTested(t *testing.T) {
	s := servertest.Start(t)
	s.AddRange(t, "both", "7000-7009", "any")
	_, err := s.Client.PutRange(t.Context(), api.Range{Name: "own", Ports: api.Spans{{First: 7100, Last: 7109}}, Nodes: api.Labels{"name": "n1"}})
	must(t, err)
	for name, address := range map[string]string{"n1": "10.0.0.1", "n2": "10.0.0.2"} {
		_, err := s.Client.PutNode(t.Context(), api.Node{Name: name, Address: ip(address), PublicAddress: ip("203.0.113.5"), Labels: api.Labels{"name": name}})
		must(t, err)
	}
	scope := verify.Scope{From: ip("198.51.100.1"), Nodes: []string{"n1"}}
	e, err := verify.Expect(t.Context(), s.Client, scope)
	must(t, err)
	if tested := fmt.Sprint(e.Targets[0].Checks); strings.Contains(tested, "7000") || !strings.Contains(tested, "7100-7109") {
		t.Errorf("tests %s", tested)
	}
	if got := fmt.Sprint(e.Untested); !strings.Contains(got, "7000-7009 tcp node n2 has these numbers at 203.0.113.5 too") {
		t.Errorf("leaves untested %s", got)
	}

	t.Log("unless the caller says where the address leads")
	scope.Addresses = map[string][]netip.Addr{"n1": {ip("203.0.113.5")}}
	e, err = verify.Expect(t.Context(), s.Client, scope)
	must(t, err)
	if tested := fmt.Sprint(e.Targets[0].Checks); !strings.Contains(tested, "7000-7009") {
		t.Errorf("tests %s", tested)
	}
}

func TestExpectRefusesWhatWouldMislead(t *testing.T) {
	s := servertest.StartWith(t, servertest.Options{AdminSecret: "the-admin-secret"})
	refuses := func(secret string, scope verify.Scope, want string) {
		t.Helper()
		scope.From = ip("10.1.0.7")
		if _, err := verify.Expect(t.Context(), s.ClientFor(t, secret), scope); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	refuses("the-admin-secret", verify.Scope{}, "berth apply")
	s.AddRange(t, "tools", "7100")
	refuses("the-admin-secret", verify.Scope{Addresses: map[string][]netip.Addr{"n9": {ip("10.0.0.9")}}}, `no node "n9"`)
	refuses("the-admin-secret", verify.Scope{Ranges: []string{"tool"}}, `no range "tool"`)
	refuses(s.Token(t, api.Token{Name: "w", Role: api.RoleWorkload, Nodes: []string{"n1"}}), verify.Scope{}, "use a reader token")
}

const sampleFile = `{"version": 1, "made": "2026-03-01T10:00:00Z",
 "from": "192.0.2.1",
 "targets": [{"node": "n1", "address": "10.0.0.1", "ranges": "7000-59999", "checks": [
   {"ports": "7000", "expect": "allowed"},
   {"ports": "7001-59999", "expect": "dropped"}]}],
 "untested": []}`

func TestADamagedFileIsRefusedAtItsLine(t *testing.T) {
	for _, c := range []struct{ old, new, want string }{
		{sampleFile, "", "f.json is empty"},
		{`"untested": []}`, "", "f.json:"},
		{`"version": 1`, `"version": 2`, "f.json:1: version 2"},
		{`"from": "192.0.2.1",`, "", `f.json:1: "from" is missing`},
		{"T10:00:00Z", " 10:00", "f.json:1: made is"},
		{"192.0.2.1", "192.0.2.0/24", "f.json:2: "},
		{"10.0.0.1", "fd00::1", "f.json:3: address fd00::1 is not of the IP family"},
		{"10.0.0.1", "224.0.0.1", "f.json:3: "},
		{`"7000",`, `"22",`, "f.json:4: 22 is in no range"},
		{`"7000",`, `"",`, "f.json:4: ports is empty"},
		{`"allowed"`, `"open"`, `f.json:4: expect is "open"`},
		{`"7001-`, `"7000-`, "f.json:5: port 7000 of node n1 is in an earlier check"},
		{`"expect": "dropped"`, `"expects": "dropped"`, `f.json:5: unknown key "expects"`},
	} {
		_, err := verify.Read("f.json", strings.NewReader(strings.Replace(sampleFile, c.old, c.new, 1)))
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %q for %.20q: got %v, want %q", c.new, c.old, err, c.want)
		}
	}
}

// network answers each probe by a function of its port.
type network func(port uint16) (verify.Outcome, error)

func (network) Source(netip.Addr) (netip.Addr, error) { return ip("192.0.2.1"), nil }

func (n network) Probe(_ context.Context, to netip.AddrPort) (verify.Outcome, error) {
	return n(to.Port())
}

func sampleExpectations(t *testing.T, file string) verify.Expectations {
	e, err := verify.Read("f.json", strings.NewReader(file))
	must(t, err)
	return e
}

func TestAHugeRangeIsSampledAtTheRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var probes atomic.Int64
		lastOpen := network(func(port uint16) (verify.Outcome, error) {
			probes.Add(1)
			if port == 7000 || port == 59999 {
				return verify.Open, nil
			}
			return verify.Dropped, nil
		})
		began, progress := time.Now(), ""
		r, err := verify.Run(t.Context(), sampleExpectations(t, sampleFile), lastOpen, verify.Options{
			Rate: 10, Sample: 99, Progress: func(done, total int) { progress = fmt.Sprint(done, " of ", total) },
		})
		must(t, err)
		if took := time.Since(began); probes.Load() != 100 || took != 10*time.Second || progress != "100 of 100" {
			t.Errorf("%d probes took %s of simulated time, and ended at %s", probes.Load(), took, progress)
		}
		if r.AsExpected != (verify.Counts{Open: 1, Dropped: 98}) || r.Different() != 1 || r.Untested[0].Ports.Size() != 52900 {
			t.Errorf("got %.600v", fmt.Sprint(r))
		}
	})
}

func TestWhatProvesNothingIsNeitherPassedNorFailed(t *testing.T) {
	e := sampleExpectations(t, strings.ReplaceAll(sampleFile, "59999", "7004"))
	var lost atomic.Bool
	n := network(func(port uint16) (verify.Outcome, error) {
		switch {
		case port == 7000 && !lost.Swap(true):
			return verify.Dropped, nil
		case port == 7001:
			return verify.Unreachable, nil
		case port == 7002:
			return "", errors.New("too many open files")
		}
		return verify.Open, nil
	})
	claimedMeanwhile := sampleExpectations(t, strings.NewReplacer(`"7000",`, `"7000,7003",`, "7001-59999", "7001-7002,7004").Replace(sampleFile))
	again := func(context.Context) (verify.Expectations, error) { return claimedMeanwhile, nil }
	r, err := verify.Run(t.Context(), e, n, verify.Options{Rate: verify.MaxRate, Again: again})
	must(t, err)
	if r.AsExpected != (verify.Counts{Open: 1}) || len(r.Differences) != 1 || r.Differences[0].Ports.String() != "7004" || r.Err() == nil {
		t.Errorf("got %v", r)
	}
	for _, gap := range []string{"7001 tcp 10.0.0.1 was reported unreachable", "7002 tcp too many open files", "7003 tcp its claim or range changed"} {
		if got := fmt.Sprint(r.Untested); !strings.Contains(got, gap) {
			t.Errorf("the untested lack %q: %s", gap, got)
		}
	}

	stopped, stop := context.WithCancel(t.Context())
	stop()
	if _, err := verify.Run(stopped, e, n, verify.Options{Rate: 1}); err == nil {
		t.Error("a run that was stopped gave a verdict")
	}
}

func TestADropIsBlamedOnABanThatOnlyTheAgentKeeps(t *testing.T) {
	e := sampleExpectations(t, strings.NewReplacer("59999", "7001", `"ranges"`, `"keptBans": "floods", "ranges"`).Replace(sampleFile))
	r, err := verify.Run(t.Context(), e, network(func(uint16) (verify.Outcome, error) { return verify.Dropped, nil }), verify.Options{Rate: verify.MaxRate})
	must(t, err)
	if len(r.Differences) != 1 || !strings.Contains(r.Differences[0].Hint, "floods") {
		t.Errorf("got %v", r)
	}
}

func TestExpectationsKnowProtocolsNamesAndAContainersOtherPorts(t *testing.T) {
	s := servertest.Start(t)
	one := func(n api.HostPort) api.Spans { return api.Spans{{First: n, Last: n}} }
	_, err := s.Client.Apply(t.Context(), api.Apply{
		Sources: []api.NamedSource{{Name: "office", Networks: api.NewNetworkSet(netip.MustParsePrefix("10.1.0.0/24"))}, {Name: "vpn", Interface: "wg0"}},
		Ranges: []api.Range{
			{Name: "game", Ports: one(7000), Protocol: api.UDP, Allow: []api.Source{"any"}},
			{Name: "admin", Ports: one(8000), Protocol: api.TCP, Allow: []api.Source{"vpn"}, Open: api.OpenAlways},
			{Name: "rest", Ports: api.OtherPorts(), ManagedBy: api.ManagedByDocker, Permit: []api.Source{"any"}},
		},
	})
	must(t, err)
	s.AddNode(t, "n1", "10.0.0.1")
	_, err = s.Client.PutClaim(t.Context(), api.Claim{Name: "box", Node: "n1", ManagedBy: api.ManagedByDocker, Ports: []api.Port{{HostPort: 5432, Allow: []api.Source{"office"}}, {HostPort: 7000}}})
	must(t, err)
	e, err := verify.Expect(t.Context(), s.Client, verify.Scope{From: ip("10.1.0.7")})
	must(t, err)
	var checks []string
	for _, c := range e.Targets[0].Checks {
		checks = append(checks, fmt.Sprint(c.Ports, " ", c.Expect))
	}
	if got := strings.Join(checks, ", "); got != "5432 allowed, 7000 dropped" {
		t.Errorf("expects %s", got)
	}
	if got := fmt.Sprint(e.Untested); len(e.Untested) != 2 || !strings.Contains(got, "8000 tcp the answer depends on whether the connection arrives on interface wg0") || !strings.Contains(got, " 7000 udp") {
		t.Errorf("leaves untested %s", got)
	}
}
