//go:build e2e && linux

package firewall_test

import (
	"encoding/binary"
	"fmt"
	"net"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/testkit/lab"
)

// says runs a command on the node, and returns the submatches of a pattern in its output.
func (d *deployment) says(command, pattern string) []string {
	d.t.Helper()
	got := d.node.Run(d.berth, strings.Fields(command)...)
	match := regexp.MustCompile(pattern).FindStringSubmatch(got)
	if match == nil {
		d.t.Fatalf("berth %s does not say %s:\n%s", command, pattern, got)
	}
	return match
}

func silent(t testing.TB, flows ...net.Conn) {
	t.Helper()
	for _, conn := range flows {
		if got, err := exchange(conn); err == nil {
			t.Errorf("%s still answers %q over %s", conn.RemoteAddr(), got, conn.RemoteAddr().Network())
		}
	}
}

func TestADeveloperAtHomeFromTheDropToTheGrantsEnd(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.node, 7100, 7101, 7102)
	server, agent := d.start(nil, "--guard-strangers")
	d.says("apply --wait -f "+d.file("berth.yaml", "ranges: [{name: tools, ports: 7100-7199, allow: [10.1.0.0/24], grantable: 4h}]"), "")
	d.says("claim arena-1 --port debug,host=7100,protocol=tcpudp --port admin,host=7101 --wait", "")
	d.says("claim arena-2 --port debug,host=7102 --wait", "")
	dev := " --token-file " + d.file("dev.token", d.says("token create dev --role access --range tools", `\S+`)[0])
	debug := []string{"tcp " + nodeOuter4 + ":7100", "udp " + nodeOuter4 + ":7100"}

	d.closed(d.outside, debug...)
	d.says("firewall drops", `198.51.100.2 +7100/udp +1 +\S+ +the range does not allow`)
	allow := d.says("firewall drops", `berth (allow arena-1:debug --from 198.51.100.2 --for 1h)`)[1]
	d.says(allow+" --name home --reason crash --wait"+dev, "home")
	flows := []net.Conn{d.connect(d.outside, debug[0]), d.connect(d.outside, debug[1])}
	d.closed(d.outside, "tcp "+nodeOuter4+":7101", "tcp "+nodeOuter4+":7102", "tcp ["+node6+"]:7100")
	d.says("firewall show", `grant +198.51.100.2/32 +tools +7100/tcp .*(59m|1h).* home by dev: crash`)
	server.Await(`grant made.*reason=crash by=dev`)

	d.says("grants remove home --wait"+dev, "removed")
	silent(t, flows...)
	d.closed(d.outside, debug...)

	// Neither a repair nor a restart moves the end, and then nothing of Berth's is running.
	d.says(strings.Replace(allow, "1h", "12s", 1)+" --wait"+dev, "")
	end := time.Now().Add(12 * time.Second)
	d.node.Run(lab.Peer(t, "nft"), "flush ruleset")
	d.closes(d.outside, "tcp "+nodeOuter4+":7101")
	server.Kill()
	agent.Kill()
	agent = d.startAgent("--guard-strangers")
	agent.Await("applied the saved state")
	agent.Kill()
	flows = []net.Conn{d.connect(d.outside, debug[0]), d.connect(d.outside, debug[1])}
	time.Sleep(time.Until(end) + silence)
	silent(t, flows...)
	d.closed(d.outside, debug...)
	d.answers(d.office, "node", "tcp "+node4+":7100")
}

func granted(c api.Claim, port string, from ...api.Source) firewall.HeldGrant {
	return firewall.HeldGrant{Grant: api.Grant{Name: c.Name, Claim: c.Name, Port: port, From: from, Expires: time.Now().Add(time.Hour)}, Holder: c}
}

func TestAGrantOpensEachKindOfPortAndNothingBeside(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	container := s.container(2)
	serve(container, 80, 81, 82, 83, 7140, 7179, 7180)
	serve(s.node, 7103, 31000, 7104)
	ranges := standardRanges()
	ranges[1].GuardTarget = new(true)
	meshed := claim("meshed", "10.244.0.2", api.Port{Name: "http", HostPort: 7105, TargetPort: 83}, api.Port{Name: "other", HostPort: 7106, TargetPort: 82})
	meshed.Mesh = &api.Mesh{Port: "http"}
	observed := claim("observed", "", api.Port{HostPort: 7103, TwinPort: 31000})
	observed.ManagedBy = api.ManagedByNomad
	claims := []api.Claim{
		claim("v4", "10.244.0.2", api.Port{Name: "debug", HostPort: 7100, TargetPort: 80}, api.Port{Name: "admin", HostPort: 7101, TargetPort: 81}),
		claim("v6", "fd44::2", api.Port{HostPort: 7102, TargetPort: 80, Protocol: api.UDP}),
		claim("block", "10.244.0.2", api.Port{HostPort: 7140, Count: 40, Protocol: api.UDP}), observed, meshed,
		claim("neighbour", "10.244.0.2", api.Port{HostPort: 7180, Protocol: api.UDP}), claim("local", "", api.Port{HostPort: 7104}),
	}
	k := s.firewall(ranges, claims...)
	opened := []string{
		"tcp 10.1.0.1:7100", "tcp 10.244.0.2:80", "udp [fd01::1]:7102", "udp [fd44::2]:80", "udp 10.1.0.1:7140", "udp 10.1.0.1:7179", "udp 10.244.0.2:7179",
		"tcp 10.1.0.1:7103", "tcp [fd01::1]:7103", "tcp 10.1.0.1:7106",
	}
	beside := []string{"tcp 10.1.0.1:7101", "tcp 10.244.0.2:81", "udp 10.1.0.1:7180", "udp 10.244.0.2:7180", "tcp 10.1.0.1:7104", "tcp 10.1.0.1:7105", "tcp 10.244.0.2:83"}
	s.closed(s.outside, opened...)

	change := firewall.Access{Grants: []firewall.HeldGrant{
		granted(claims[0], "debug", "198.51.100.2"), granted(claims[1], "", "fd02::/64"), granted(claims[2], "", "198.51.100.0/24"),
		granted(observed, "", "198.51.100.2", "fd02::2"), granted(meshed, "", "198.51.100.2"), granted(claims[6], "", "198.51.100.3"),
	}}
	must(t, k.UpdateAccess(change))
	var flows []net.Conn
	for _, target := range opened {
		flows = append(flows, s.connect(s.outside, target))
	}
	s.closed(s.outside, beside...)
	s.answers(s.office, "", beside[:5]...)

	must(t, k.UpdateAccess(firewall.Access{RemovedGrants: []string{"v4", "v6", "block", "observed", "meshed"}}))
	silent(t, flows...)
	s.closed(s.outside, opened...)
}

func TestABanCutsFlowsInTheRangesAndEndsByItself(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.node, 22, 7000, 7100)
	serve(d.container(2), 80)
	server, agent := d.start(standardRanges(), "--guard-strangers")
	d.says("claim a --port game,host=7000,protocol=tcpudp --port debug,host=7100", "")
	d.says("claim b --port game,host=7001,target=80,protocol=udp --target-address 10.244.0.2", "")
	d.says("allow a:debug --from 198.51.100.2 --for 1h --wait", "")
	game := []string{"tcp " + nodeOuter4 + ":7000", "udp " + nodeOuter4 + ":7000", "udp " + nodeOuter4 + ":7001", "tcp [" + node6 + "]:7000"}
	var flows []net.Conn
	for _, target := range game {
		flows = append(flows, d.connect(d.outside, target))
	}
	debug, ssh, player := d.connect(d.outside, "tcp "+node4+":7100"), d.connect(d.outside, "tcp "+node4+":22"), d.connect(d.office, "tcp "+node4+":7000")

	d.says("ban --range game --reason floods --wait -f "+d.file("list", "# a list\n198.51.100.0/24\n198.51.100.2 ; twice\nfd02::/48\n"), "list-game")
	silent(t, flows...)
	d.closed(d.outside, game...)
	d.carries(debug, "node")
	d.says("firewall drops", `fd02::2 +7000/tcp .* banned`)
	d.says("firewall show", `ban +198.51.100.0/24, .* game .*floods`)
	d.says("bans remove list-game --wait", "")
	d.answers(d.outside, "", game...)

	d.says("ban 198.51.100.2 --for 5s --wait", "")
	server.Kill()
	agent.Kill()
	silent(t, debug)
	d.closed(d.outside, game[:3]...)
	d.carries(ssh, "node")
	d.carries(player, "node")
	d.answers(d.outside, "", game...)
}

// spray sends a datagram to port 7000 from each of so many source ports of an address.
func spray(t testing.TB, from *lab.Host, source, to string, ports int) {
	for port := range ports {
		conn := dialUDP(t, from, net.JoinHostPort(source, fmt.Sprint(20000+port)), net.JoinHostPort(to, "7000"))
		_, err := conn.Write([]byte("x"))
		must(t, err)
		must(t, conn.Close())
	}
}

func TestOneCallerCannotFillTheTableOfFlows(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.node, 7000)
	game := newRange("game", 7000, 7099, "any")
	d.start([]api.Range{game}, "--guard-strangers")
	d.says("claim a --port game,host=7000,protocol=tcpudp --wait", "")
	tracked := func(family string) int {
		return strings.Count(d.node.Run(lab.Peer(t, "conntrack"), "-L", "-f", family, "-p", "udp", "--orig-port-dst", "7000"), "\n")
	}
	spray(t, d.outside, "198.51.100.2", nodeOuter4, 500)
	if got := tracked("ipv4"); got < 400 {
		t.Fatalf("without a limit there are only %d flows", got)
	}

	d.says("apply --wait -f "+d.file("berth.yaml", "ranges: [{name: game, ports: 7000-7099, allow: [any], perSource: {flows: 16}}]"), "perSource")
	d.node.Run(lab.Peer(t, "conntrack"), "-D", "-p", "udp")
	early := []net.Conn{d.connect(d.outside, "udp "+nodeOuter4+":7000"), d.connect(d.outside, "tcp [fd02::1]:7000")}
	spray(t, d.outside, "198.51.100.2", nodeOuter4, 5000)
	for i := range 4 {
		source := fmt.Sprint("fd02::10", i)
		d.outside.Run(lab.Peer(t, "ip"), "address", "add", source+"/64", "dev", "eth0", "nodad")
		spray(t, d.outside, source, "fd02::1", 50)
	}
	if four, six := tracked("ipv4"), tracked("ipv6"); four != 16 || six != 15 {
		t.Errorf("there are %d flows over IPv4 and %d beside a TCP connection over IPv6, want 16 and 15", four, six)
	}
	d.closed(d.outside, "tcp "+nodeOuter4+":7000")
	d.carries(early[0], "node")
	d.carries(early[1], "node")
	d.answers(d.office, "node", "udp "+node4+":7000")
	d.says("firewall drops", `198.51.100.2 +7000/udp +4985 .* too many flows`)

	d.node.Run(lab.Peer(t, "conntrack"), "-D", "-p", "udp")
	d.answers(d.outside, "node", "tcp "+nodeOuter4+":7000")
}

func TestPlayersStayWhileForgedSourcesFillTheSets(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	received := serveUDP(s.node, ":7000")
	game := newRange("game", 7000, 7099, "any")
	game.PerSource = api.PerSource{Flows: 4, PacketsPerSecond: 20}
	s.firewall([]api.Range{game}, claim("a", "", api.Port{HostPort: 7000, Protocol: api.UDP}))
	player := s.connect(s.office, "udp "+node4+":7000")

	s.outside.Run(lab.Peer(t, "ip"), "route", "add", "local", "100.64.0.0/10", "dev", "lo")
	s.node.Run(lab.Peer(t, "ip"), "route", "add", "100.64.0.0/10", "via", "198.51.100.2")
	forge(t, s.outside, 70000, 7000, 7001)
	s.carries(player, "node")
	s.answers(s.outside, "node", "udp "+nodeOuter4+":7000")
	for set, most := range map[string]int{"flows4_4.game": 65536, "dropped4_unclaimed": firewall.MaxDrops} {
		if got := strings.Count(s.node.Run(lab.Peer(t, "nft"), "list set inet berth "+set), " 100.") - 1; got < most*9/10 || got > most {
			t.Errorf("%s has %d forged sources, want it full at %d", set, got, most)
		}
	}

	before := received.Load()
	must(t, player.SetDeadline(time.Time{}))
	for range 500 {
		_, _ = player.Write([]byte("x"))
	}
	time.Sleep(silence)
	if got := received.Load() - before; got == 0 || got > 100 {
		t.Errorf("of a burst of 500 packets, %d passed a limit of 20 a second", got)
	}
}

// forge sends a datagram to each port from each of so many addresses in 100.64.0.0/10.
func forge(t testing.TB, from *lab.Host, sources int, ports ...int) {
	socket := ipv4.NewPacketConn(from.ListenPacket("udp4", ":0"))
	for i := range sources {
		for _, port := range ports {
			source := &ipv4.ControlMessage{Src: net.IPv4(100, byte(64+i>>16), byte(i>>8), byte(i))}
			_, err := socket.WriteTo([]byte("x"), source, &net.UDPAddr{IP: ip(nodeOuter4).AsSlice(), Port: port})
			must(t, err)
		}
	}
}

func TestTheListingOfGrantsBansAndLimitsLoadsAgain(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 7000, 7100)
	ranges := standardRanges()
	ranges[0].PerSource = api.PerSource{Flows: 100, PacketsPerSecond: 1000}
	c := claim("a", "", api.Port{HostPort: 7000}, api.Port{HostPort: 7100})
	k := s.firewall(ranges, c)
	g := granted(c, "", "198.51.100.0/24", "fd02::/64")
	g.Owner, g.Reason = "dev", strings.Repeat(`a "long" réason `, 12)
	must(t, k.UpdateAccess(firewall.Access{Grants: []firewall.HeldGrant{g}, Bans: []api.Ban{{Name: "b", Range: "game", From: []api.Source{"10.1.0.2", "fd01::/56"}}}}))
	k.Close()
	s.answers(s.outside, "node", "tcp "+node4+":7000")
	tool := lab.Peer(t, "nft")
	load := s.node.Command(tool, "-f", "-")
	load.Stdin = strings.NewReader("flush ruleset\n" + s.node.Run(tool, "list ruleset"))
	_, err := s.node.OutputCmd(load)
	must(t, err)
	s.answers(s.outside, "node", "tcp "+node4+":7100", "tcp ["+node6+"]:7100")
	s.closed(s.office, "tcp "+node4+":7000", "tcp ["+node6+"]:7000")
}

func TestARepairClosesTheRangesBeforeItLoadsALongListOfBans(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 7000)
	k := s.firewall(standardRanges()[:1], claim("a", "", api.Port{HostPort: 7000}))
	list := api.Ban{Name: "list", From: []api.Source{"198.51.100.2"}}
	for i := range 5000 {
		list.From = append(list.From, nthSource(12, i))
	}
	must(t, k.UpdateAccess(firewall.Access{Bans: []api.Ban{list}}))
	began := s.generation()
	must(t, k.Repair())
	whole := s.generation() - began
	s.node.Run(lab.Peer(t, "nft"), "flush ruleset")
	began = s.generation()
	s.repair(k)
	if flushed := s.generation() - began; flushed != whole+1 {
		t.Errorf("a whole table is replaced in %d transactions, and a flushed one in %d; want one more", whole, flushed)
	}
	s.answers(s.office, "node", "tcp "+node4+":7000")
	s.closed(s.outside, "tcp "+node4+":7000")
}

// generation returns the kernel's count of the node's nftables transactions.
func (s *site) generation() uint32 {
	var conn *netlink.Conn
	must(s.t, s.node.Do(func() (err error) {
		conn, err = netlink.Dial(unix.NETLINK_NETFILTER, nil)
		return err
	}))
	defer func() { _ = conn.Close() }()
	header := netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETGEN, Flags: netlink.Request}
	replies, err := conn.Execute(netlink.Message{Header: header, Data: make([]byte, 4)})
	must(s.t, err)
	return binary.BigEndian.Uint32(replies[0].Data[8:]) // the first attribute, after two headers
}
