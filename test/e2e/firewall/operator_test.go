//go:build e2e && linux

package firewall_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// scatter replaces the node's ranges and claims with random ones on the
// numbers 7000 to 7008, and returns a port that opens once they are in force.
func (d *deployment) scatter(random *rand.Rand, round int) (marker int) {
	old, err := d.api.Claims(d.t.Context(), api.ClaimFilter{})
	must(d.t, err)
	for _, c := range old {
		d.release(c.Name)
	}
	ranges := []api.Range{newRange("marker", 7100, 7199, "any")}
	for i := range 2 {
		r := newRange(fmt.Sprint("r", i), api.HostPort(7000+4*i), api.HostPort(7002+4*i+random.IntN(2)))
		for range random.IntN(5) {
			r.Allow = append(r.Allow, pick[api.Source](random, "any", "10.1.0.0/24", "10.1.0.2", "10.1.0.3", "198.51.100.0/30", "fd01::/64", "fd00::/8", "0.0.0.0/0"))
		}
		r.Open = pick(random, api.OpenClaimed, api.OpenClaimed, api.OpenAlways)
		r.Nodes = map[int]api.Labels{i: {"pool": "other"}}[round]
		ranges = append(ranges, r)
	}
	if round == 1 { // a range leaves a node where programs listen only by being defined anew
		must(d.t, d.api.DeleteRange(d.t.Context(), "r1"))
	}
	_, err = d.api.Apply(d.t.Context(), api.Apply{Ranges: ranges, Prune: true})
	must(d.t, err)
	for i := range 6 {
		c := claim(fmt.Sprint("c", i), pick(random, "", "10.244.0.2", "fd44::2"),
			api.Port{Name: "p", HostPort: api.HostPort(7000 + random.IntN(8)), Count: random.IntN(3), Protocol: pick(random, api.TCP, api.UDP, api.TCPUDP)})
		c.ManagedBy = pick(random, "", "", api.ManagedByNomad)
		if _, err := d.api.PutClaim(d.t.Context(), c); api.CodeOf(err) != api.CodePortTaken && api.CodeOf(err) != api.CodeInvalid {
			must(d.t, err)
		}
	}
	d.scatterAccess(random)
	marker = 7100 + round
	serveTCP(d.node, marker)
	d.put(claim("marker", "", api.Port{HostPort: api.HostPort(marker)}))
	return marker
}

// scatterAccess replaces the bans, and adds grants. Some of each have ended when it returns.
func (d *deployment) scatterAccess(random *rand.Rand) {
	const brief = api.Duration(time.Second)
	terms := func() ([]api.Source, api.Duration) {
		return []api.Source{pick[api.Source](random, "198.51.100.2", "198.51.100.0/25", "198.51.100.3", "fd02::2", "fd02::/64", "10.1.0.2", "fd01::/56")},
			pick(random, brief, api.Duration(time.Hour), api.Duration(time.Hour))
	}
	for i := range 12 {
		g := api.Grant{Name: fmt.Sprint("g", i), Claim: fmt.Sprint("c", random.IntN(6)), Port: pick(random, "", "p")}
		g.From, g.For = terms()
		if _, err := d.api.PutGrant(d.t.Context(), g); api.CodeOf(err) != api.CodeNotFound && api.CodeOf(err) != api.CodeInvalid {
			must(d.t, err)
		}
	}
	for i := range 2 {
		b := api.Ban{Name: fmt.Sprint("b", i), Range: pick(random, "", "r0", "r1")}
		if b.From, b.For = terms(); b.From[0] == "10.1.0.2" {
			b.Range = "r0" // that caller must reach the marker
		}
		_, err := d.api.ForcePutBan(d.t.Context(), b)
		must(d.t, err)
	}
	must(d.t, d.api.RemoveGrant(d.t.Context(), "g0"))
	time.Sleep(time.Duration(brief) + silence)
}

// TestExplainAgreesWithRealPackets is a seeded property: whatever the ranges,
// claims, grants and bans, what "berth explain" says of a packet is what happens to it.
func TestExplainAgreesWithRealPackets(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.start(nil, "--guard-strangers")
	container := d.container(2)
	for port := 7000; port <= 7008; port++ {
		serve(container, port)
		serveTCP(d.node, port)
		// A socket on all addresses would answer the outside from the address that faces it.
		for _, address := range []string{node4, node6} {
			serveUDP(d.node, net.JoinHostPort(address, fmt.Sprint(port)))
		}
	}
	type path struct {
		from                *lab.Host
		source, destination string
	}
	paths := []path{{d.office, "10.1.0.2", node4}, {d.office, "fd01::2", node6}, {d.outside, "198.51.100.2", node4}, {d.outside, "fd02::2", node6}}
	random, reasons := rand.New(rand.NewPCG(1, 2)), map[string]int{}
	for round := range 8 {
		d.answers(d.office, "node", fmt.Sprintf("tcp %s:%d", node4, d.scatter(random, round)))
		closed := map[*lab.Host][]string{}
		for range 35 {
			p, port, protocol := pick(random, paths...), 7000+random.IntN(9), pick(random, "tcp", "udp")
			var said struct {
				Allowed bool
				Verdict struct{ Reason, Forward string }
			}
			must(t, json.Unmarshal([]byte(d.node.Run(d.berth, "explain", fmt.Sprintf("n1:%d/%s", port, protocol), "--from", p.source, "-o", "json")), &said))
			reasons[said.Verdict.Reason]++
			switch target := protocol + " " + net.JoinHostPort(p.destination, fmt.Sprint(port)); {
			case !said.Allowed:
				closed[p.from] = append(closed[p.from], target)
			case said.Verdict.Forward != "":
				reasons["forwarded"]++
				d.answers(p.from, container.Name, target)
			default:
				d.answers(p.from, "node", target)
			}
		}
		for from, targets := range closed {
			d.closed(from, targets...)
		}
	}
	for _, reason := range []string{"claimed", "always_open", "unguarded", "source_not_allowed", "unclaimed", "forwarded", "granted", "banned"} {
		if reasons[reason] == 0 {
			t.Errorf("no case was %s: %v", reason, reasons)
		}
	}
}

func TestTheExportedFileFiltersWithoutAnAgent(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	config := d.file("berth.yaml", ownRanges+`  - {name: six, ports: "7200,7300-7301", allow: ["fd01::/64"]}
  - {name: own, ports: 7400, managedBy: nomad, network: 198.51.100.0/24}
`)
	file := d.file("berth.nft", d.node.Run(d.berth, "firewall", "export", "--format", "nft", "-f", config))
	for range 2 {
		d.node.Run(lab.Peer(t, "nft"), "-f", file)
	}
	serve(d.node, 7000, 7100, 7300, 7400)
	container := d.container(2)
	serve(container, 80)
	d.portmap(container, "10.244.0.2", api.Port{HostPort: 7101, TargetPort: 80})

	d.answers(d.office, "", "udp "+node4+":7000", "tcp "+node4+":7100", "tcp "+node4+":7101", "tcp ["+node6+"]:7300", "tcp "+node4+":7400")
	d.answers(d.outside, "node", "udp "+nodeOuter4+":7000", "tcp ["+node6+"]:7000")
	d.answers(d.node, "node", "tcp 127.0.0.1:7300")
	d.closed(d.outside, "tcp "+node4+":7100", "udp "+nodeOuter4+":7100", "tcp "+node4+":7101", "tcp ["+node6+"]:7300", "tcp "+nodeOuter4+":7400")
	d.closed(d.office, "tcp "+node4+":7300", "tcp ["+node6+"]:7100")
}

// findings runs the doctor, and returns its findings as "severity code" lines.
func (d *deployment) findings(args ...string) string {
	out, _ := d.node.Output(d.berth, append([]string{"doctor", "-o", "json"}, args...)...) // it fails when it finds an error
	var diagnosis struct {
		Findings []struct{ Severity, Code, Fix string }
		Skipped  []string
	}
	must(d.t, json.Unmarshal([]byte(out), &diagnosis))
	lines := diagnosis.Skipped
	for _, f := range diagnosis.Findings {
		lines = append(lines, f.Severity+" "+f.Code)
	}
	return strings.Join(lines, ", ")
}

func TestTheDoctorFindsWhatIsWrongWithAHost(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	_, agent := d.start(standardRanges())
	d.put(claim("a", "10.244.0.2", api.Port{Range: "tools"}))
	expect := func(want string, args ...string) {
		t.Helper()
		if got := d.findings(args...); got != want {
			t.Errorf("found %q, want %q", got, want)
		}
	}
	expect("")

	d.node.Sysctl("net.ipv4.ip_local_port_range", "7150 60000")
	d.node.Sysctl("net.ipv4.ip_forward", "0")
	stranger := serveTCP(d.node, 7050)
	expect("warning ephemeral_overlap, warning stranger, error forwarding_off")
	expect("warning ephemeral_overlap, warning stranger", "-f", d.file("berth.yaml", ownRanges))
	if out, err := d.node.Output(d.berth, "doctor"); err == nil || !strings.Contains(out, "fix: sysctl -w net.ipv4.ip_forward=1") {
		t.Errorf("got %v with\n%s", err, out)
	}

	d.node.Sysctl("net.ipv4.ip_local_reserved_ports", "7000-7199")
	d.node.Forward()
	must(t, stranger.Close())
	agent.Stop()
	d.node.Run(d.berth, "firewall", "remove")
	expect("error agent_silent, error rules_missing", "--node", "n1")
}

// TestTheDoctorAgreesWithOtherFirewalls checks each verdict with real packets.
func TestTheDoctorAgreesWithOtherFirewalls(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.start([]api.Range{newRange("tools", 7100, 7199, "10.1.0.0/24")})
	d.put(claim("local", "", api.Port{HostPort: 7110}))
	d.put(claim("forwarded", "10.244.0.2", api.Port{HostPort: 7120, TargetPort: 80}))
	serveTCP(d.node, 7110)
	serve(d.container(2), 80)
	targets := []string{"tcp " + node4 + ":7110", "tcp " + node4 + ":7120"}
	nft, iptables := lab.Peer(t, "nft"), lab.Peer(t, "iptables-nft")
	const input = "table inet other { chain in { type filter hook input priority 0; policy drop; iif lo accept; ct state established,related accept; "
	const closedInput = "-P INPUT DROP; -A INPUT -i lo -j ACCEPT; "
	for rules, blocks := range map[string]bool{
		input + "tcp dport 22 accept; }; }":                                        true,
		input + "tcp dport { 22, 7000-7110 } accept; }; }":                         false,
		input + "tcp dport { 22, 7000-7109, 7111 } accept; }; }":                   true,
		input + "ip saddr 10.1.0.0/24 tcp dport 7100-7199 accept; }; }":            false,
		input + "ip saddr 10.2.0.0/16 accept; udp dport 7100-7199 accept; }; }":    true,
		input + "jump zone; reject; }; chain zone { iifname \"eth*\" accept; }; }": false,
		"-A INPUT -p tcp --dport 7110 -j REJECT":                                   true,
		"-P FORWARD DROP":                                                          true,

		closedInput + "-N user; -A INPUT -j user; -A user -p tcp -m multiport --dports 22,7100:7199 -m conntrack --ctstate NEW,ESTABLISHED -j ACCEPT": false,
		closedInput + "-A INPUT -p tcp -m multiport --dports 22,7111:7199 -j ACCEPT":                                                                  true,
		"-P FORWARD DROP; -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT":                                                                           false,
	} {
		table := "inet other"
		if strings.HasPrefix(rules, "-") {
			table = "ip filter"
			for rule := range strings.SplitSeq(rules, ";") {
				d.node.Run(iptables, strings.Fields(rule)...)
			}
		} else {
			d.node.Run(nft, rules)
		}
		if !blocks {
			d.answers(d.office, "", targets...)
		} else if len(answering(d.office, targets)) == len(targets) {
			t.Errorf("%s blocks nothing", rules)
		}
		if got := d.findings(); got != map[bool]string{true: "error other_firewall"}[blocks] {
			t.Errorf("%s: found %q", rules, got)
		}
		d.node.Run(nft, "delete table "+table)
	}
}
