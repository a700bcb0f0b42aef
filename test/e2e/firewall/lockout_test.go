//go:build e2e && linux

package firewall_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

func TestWideningHoldsBackOnlyTheListenersNumber(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	mail := serveTCP(d.node, 25)
	_, agent := d.start([]api.Range{newRange("low", 30, 39, "10.1.0.0/24")})
	serveTCP(d.node, 30)
	d.closed(d.office, "tcp 10.1.0.1:30")

	d.putRanges(newRange("low", 20, 39, "10.1.0.0/24"))
	d.put(claim("a", "", api.Port{HostPort: 23}))
	serveTCP(d.node, 23)
	d.awaitStatus("a", api.Enforced, "")
	serveTCP(d.node, 24)
	holds := func() {
		t.Helper()
		d.closes(d.outside, "tcp 10.1.0.1:23")
		d.answers(d.office, "node", "tcp 10.1.0.1:23")
		d.answers(d.outside, "node", "tcp 10.1.0.1:25")
		d.closed(d.office, "tcp 10.1.0.1:30", "tcp 10.1.0.1:24")
	}
	holds()
	agent.Await("NOT closing .* range=low listener=.25/tcp")
	d.awaitNode("the report", func(s api.NodeStatus) bool {
		return slices.Equal(s.HeldBack, []string{"low"}) && s.HeldBackPorts.String() == "25"
	})
	if shown := d.node.Run(d.berth, "firewall", "show"); !regexp.MustCompile(`low +20-24,26-39 +any +closed.*\nlow +25 +any +NOT FILTERED`).MatchString(shown) {
		t.Errorf("the rules are shown as:\n%s", shown)
	}

	// The agent's files and the kernel's table each remember it without the other.
	agent.Stop()
	d.node.Run(d.berth, "firewall", "remove")
	agent = d.startAgent()
	agent.Await("agent ready")
	holds()
	agent.Stop()
	must(t, os.RemoveAll(filepath.Join(d.dir, "agent")))
	d.startAgent().Await("agent ready")
	holds()

	must(t, mail.Close())
	d.awaitNode("the added numbers to be guarded", func(s api.NodeStatus) bool { return len(s.HeldBack) == 0 })
	serveTCP(d.node, 25)
	d.closed(d.office, "tcp 10.1.0.1:25")
}

func TestRenamingARangeOpensNothing(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.start([]api.Range{newRange("old", 7000, 7009, "10.1.0.0/24")})
	serveTCP(d.node, 7000)
	_, err := d.api.Apply(t.Context(), api.Apply{Ranges: []api.Range{newRange("new", 7000, 7009, "10.1.0.0/24")}, Prune: true})
	must(t, err)
	d.put(claim("a", "", api.Port{HostPort: 7001}))
	serveTCP(d.node, 7001)
	d.answers(d.office, "node", "tcp 10.1.0.1:7001")
	d.closes(d.outside, "tcp 10.1.0.1:7001")
	d.closed(d.outside, "tcp 10.1.0.1:7000")
}

func TestUpFailsWhenTheKernelKeepsRefusing(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	// A table with this flag takes changes only from the process that made it.
	owner := d.node.Command(lab.Peer(t, "nft"), "-i")
	input, err := owner.StdinPipe()
	must(t, err)
	d.node.StartCmd(owner)
	_, err = input.Write([]byte("add table inet berth { flags owner; }\n"))
	must(t, err)
	lab.Eventually(t, "the table", func() error {
		_, err := d.node.Output(lab.Peer(t, "nft"), "list table inet berth")
		return err
	})
	up := d.node.Start(d.berth, "up", "--data", d.dir)
	up.Await("(?s)berth: .*keeps refusing.*another program owns.*--firewall=false")
	if status := up.Wait(); status != 1 {
		t.Errorf("up ended with status %d", status)
	}
}

func TestUpWithoutTheFirewallTellsOfRulesThatStayed(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	for _, flag := range []string{"--firewall", "--firewall=false"} {
		up := d.node.Start(d.berth, "up", flag, "--data", d.dir)
		up.Await("Press Ctrl-C")
		if up.Stop(); strings.Contains(up.Output(), "reaches every port") || !strings.Contains(up.Output(), "berth firewall remove") {
			t.Errorf("with %s, up said:\n%s", flag, up.Output())
		}
	}
}

func alwaysOpen(name string, first, last api.HostPort, allow ...api.Source) api.Range {
	r := newRange(name, first, last, allow...)
	r.Open = api.OpenAlways
	return r
}

func TestAnAlwaysOpenRangeGuardsARunningService(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.node, 6379, 6380)
	d.start([]api.Range{alwaysOpen("early", 6380, 6380, "10.1.0.0/24")})
	d.closed(d.outside, "tcp 10.1.0.1:6380", "udp 198.51.100.1:6380")

	visitor := d.connect(d.outside, "tcp 10.1.0.1:6379")
	said := d.node.Run(d.berth, "apply", "-f", d.file("berth.yaml", "ranges: [{name: db, ports: 6379, allow: [10.1.0.0/24], open: always}]"))
	if !strings.Contains(said, "guards 6379") || !strings.Contains(said, "SSH") {
		t.Errorf("apply said:\n%s", said)
	}
	d.closes(d.outside, "tcp 10.1.0.1:6379")
	d.answers(d.office, "node", "tcp 10.1.0.1:6379", "tcp 10.1.0.1:6380")
	if got, err := exchange(visitor); err == nil {
		t.Errorf("the visitor still gets %q", got)
	}
}

func TestAnAlwaysOpenRangeLeavesSSHOpenUntilItAdmitsTheOperator(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serveTCP(d.node, 22)
	serveTCP(d.node, 25)
	operator := d.connect(d.outside, "tcp 10.1.0.1:22")
	colleague := d.connect(d.office, "tcp 10.1.0.1:22")
	d.start([]api.Range{alwaysOpen("low", 20, 29, "10.1.0.0/24")})
	d.awaitNode("the report", func(s api.NodeStatus) bool { return s.HeldBackPorts.String() == "22" })
	d.closed(d.outside, "tcp 10.1.0.1:25")
	d.carries(operator, "node")

	must(t, operator.Close())
	d.awaitNode("the port to be guarded", func(s api.NodeStatus) bool { return len(s.HeldBack) == 0 })
	d.closed(d.outside, "tcp 10.1.0.1:22")
	d.carries(colleague, "node")
}

func TestAnSSHServerIsKnownByItsNameOnAnyPort(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.listenAs("sshd", 2222)

	up := d.node.Start(d.berth, "up", "--firewall", "--data", d.dir, "-f", d.file("berth.yaml", "ranges: [{name: admin, ports: 2220-2229, allow: [10.1.0.0/24], open: always}]"))
	up.Await(`admin +2220-2229 +10.1.0.0/24 \(NOT on 2222, which stays open to anyone`)
	d.connects(d.outside, 2222)
}

// listenAs has a program of some name hold a listening socket.
func (d *deployment) listenAs(name string, port int) {
	listener := d.node.Listen("tcp", fmt.Sprint(":", port))
	socket, err := listener.(*net.TCPListener).File()
	must(d.t, err)
	program := filepath.Join(d.dir, name)
	must(d.t, os.Symlink(lab.Peer(d.t, "sh"), program))
	cmd := d.node.Command(program, "-c", "echo started; sleep 600 3<&-; exit")
	cmd.ExtraFiles = []*os.File{socket}
	d.node.StartCmd(cmd).Await("started")
	must(d.t, errors.Join(socket.Close(), listener.Close()))
}

func (d *deployment) connects(from *lab.Host, port int) {
	d.t.Helper()
	ctx, cancel := context.WithTimeout(d.t.Context(), 10*silence)
	defer cancel()
	conn, err := from.Dial(ctx, "tcp", fmt.Sprint(node4, ":", port))
	must(d.t, err)
	must(d.t, conn.Close())
}

func TestTheKubeletsPortStaysOpenInAnotherSystemsRange(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.listenAs("kubelet", 10250)
	serveTCP(d.node, 10251)
	games := newRange("games", 10000, 10999, "10.1.0.0/24")
	games.ManagedBy = api.ManagedByAgones
	d.start([]api.Range{games})
	d.connects(d.outside, 10250)
	d.closed(d.outside, "tcp 10.1.0.1:10251")
	d.awaitDoctor(`10250/tcp \(kubelet\)`)
}

func TestAnAgentThatMayNotLookSaysSoAndLocksNobodyOut(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.listenAs("sshd", 2222)
	d.startServer(alwaysOpen("ops", 2200, 2299, "10.1.0.0/24"))
	agent := d.node.Start(lab.Peer(t, "setpriv"), "--bounding-set", "-all,+net_admin", d.berth, "agent", "--node", "n1", "--address", node4, "--data", filepath.Join(d.dir, "agent"))
	agent.Await("cannot see which program listens there.*CAP_SYS_PTRACE.*2222/tcp")
	agent.Await("agent ready")
	d.connects(d.outside, 2222)
	d.awaitDoctor("holds back 2222")
}
