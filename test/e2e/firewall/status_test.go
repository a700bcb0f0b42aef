//go:build e2e && linux

package firewall_test

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	bpflink "github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

func (d *deployment) awaitStatus(claim string, state api.FirewallState, reason string) {
	d.t.Helper()
	lab.Eventually(d.t, "the status of "+claim, func() error {
		c, err := d.api.Claim(d.t.Context(), claim)
		if err == nil && (c.Status.Firewall != state || !strings.Contains(c.Status.Reason, reason) || reason == "" && c.Status.Reason != "") {
			err = fmt.Errorf("it is %+v, want %s with %q", c.Status, state, reason)
		}
		return err
	})
}

// standIn loads a program that lets every packet pass, under another's name.
func standIn(t *testing.T, name string, kind ebpf.ProgramType, pass int32) *ebpf.Program {
	p, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: name, Type: kind, License: "MIT", Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, pass), asm.Return()}})
	must(t, err)
	t.Cleanup(func() { _ = p.Close() })
	return p
}

// attachCilium puts a program with a name of Cilium's on the node's first interface.
func (d *deployment) attachCilium(t *testing.T) (eth netlink.Link, tcx bpflink.Link) {
	err := d.node.Do(func() (err error) {
		eth, err = netlink.LinkByName("eth0")
		if err == nil {
			tcx, err = bpflink.AttachTCX(bpflink.TCXOptions{Interface: eth.Attrs().Index, Attach: ebpf.AttachTCXIngress, Program: standIn(t, "cil_from_netdev", ebpf.SchedCLS, -1)})
		}
		return err
	})
	if errors.Is(err, ebpf.ErrNotSupported) && os.Getenv(lab.InGuest) != "" {
		t.Skip("tcx came with Linux 6.6")
	}
	must(t, err)
	t.Cleanup(func() { _ = tcx.Close() })
	return eth, tcx
}

func TestADataPathAheadOfNetfilterIsReported(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.startServer(standardRanges()...)
	// As under its unit, the agent may list programs, but not read the names of tcx and XDP ones.
	d.node.Start(lab.Peer(t, "setpriv"), "--bounding-set", "-all,+net_admin", d.berth, "agent", "--node", "n1", "--address", node4, "--data", filepath.Join(d.dir, "agent")).Await("agent ready")
	d.put(claim("a", "", api.Port{Range: "tools"}))
	d.awaitStatus("a", api.Enforced, "")

	eth, tcx := d.attachCilium(t)
	d.awaitStatus("a", api.Enforced, "(tcx on eth0) gets packets ahead of netfilter, and the agent cannot tell")
	d.node.Run(lab.Peer(t, "ip"), "link", "add", "cilium_host", "type", "veth", "peer", "name", "cilium_net")
	d.awaitStatus("a", api.Unguarded, "Cilium's eBPF program")
	d.node.Run(lab.Peer(t, "ip"), "link", "delete", "cilium_host")
	must(t, tcx.Close())
	d.awaitStatus("a", api.Enforced, "")

	must(t, d.node.Do(func() error {
		index := eth.Attrs().Index
		qdisc := &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}}
		filter := &netlink.BpfFilter{
			FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_INGRESS, Handle: 1, Protocol: unix.ETH_P_ALL, Priority: 1},
			Fd:          standIn(t, "cil_from_netdev", ebpf.SchedCLS, 0).FD(), Name: "cil_from_netdev-eth0", DirectAction: true,
		}
		return errors.Join(netlink.QdiscAdd(qdisc), netlink.FilterAdd(filter))
	}))
	d.awaitStatus("a", api.Unguarded, "cil_from_netdev-eth0 (tc on eth0)")
	if out, err := d.node.Output(d.berth, "doctor"); err == nil || !strings.Contains(out, "data_path_bypass") {
		t.Errorf("doctor said %s, %v", out, err)
	}
}

// awaitNotify stands in for systemd: it returns what the node's programs send to NOTIFY_SOCKET.
func (d *deployment) awaitNotify() <-chan string {
	path := filepath.Join(d.dir, "notify")
	socket, told := d.node.ListenPacket("unixgram", path), make(chan string, 10)
	d.node.Env = append(d.node.Env, "NOTIFY_SOCKET="+path)
	go func() {
		buf := make([]byte, 100)
		for n, _, err := socket.ReadFrom(buf); err == nil; n, _, err = socket.ReadFrom(buf) {
			told <- string(buf[:n])
		}
	}()
	return told
}

func ready(t *testing.T, told <-chan string) {
	t.Helper()
	select {
	case text := <-told:
		if text != "READY=1" {
			t.Fatalf("systemd was told %q", text)
		}
	case <-time.After(lab.Patience):
		t.Fatal("systemd was told nothing")
	}
}

func TestAnAgentTellsSystemdOnceItsRulesAreIn(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.node, 7100)
	told := d.awaitNotify()
	agent := d.node.Start("env", "BERTH_TOKEN="+adminToken, d.berth, "agent", "--node", "n1", "--address", node4, "--data", filepath.Join(d.dir, "agent"), "--guard-strangers")
	agent.Await("cannot follow the servers")
	if len(told) > 0 {
		t.Error("an agent without rules said that it was ready")
	}
	server := d.startServer(standardRanges()...)
	ready(t, told) // the server
	ready(t, told)
	d.closes(d.outside, "tcp "+nodeOuter4+":7100")

	// After a reboot it needs no server.
	agent.Stop()
	server.Stop()
	d.node.Run(lab.Peer(t, "nft"), "flush", "ruleset")
	d.startAgent()
	ready(t, told)
	d.closed(d.outside, "tcp "+nodeOuter4+":7100")
}

func TestUpIsReadyOnlyOnceAClaimWorks(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	told := d.awaitNotify()
	file := d.file("berth.yaml", ownRanges+"workloads: [{name: w, command: [sh, -c, 'echo socket=$NOTIFY_SOCKET.; sleep 600'], ports: ['p,range=tools']}]\n")
	up := d.node.Start(d.berth, "up", "-f", file, "--firewall", "--node", "n1", "--data", d.dir, "--token-file", d.file("token", adminToken))
	web := &http.Client{Transport: d.node.Transport()}
	// No pause between the tries: the gap that this looks for lasts milliseconds.
	for deadline := time.Now().Add(lab.Patience); ; {
		reply, err := web.Get("http://127.0.0.1:4780/readyz")
		if err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK {
			break
		} else if time.Now().After(deadline) {
			t.Fatal("berth up never got ready")
		}
	}
	d.put(claim("first", "", api.Port{Range: "tools"}))
	ready(t, told)
	up.Await(`socket=\.`)
}

func TestRunAndWaitHoldOnUntilTheKernelHasThePort(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	_, agent := d.start(standardRanges())
	serve(d.container(2), 80)
	target := "tcp " + node4 + ":7100"
	d.node.Run(d.berth, "claim", "a", "--port", "p,range=tools,target=80", "--target-address", "10.244.0.2", "--wait")
	d.answers(d.office, "container2", target)

	agent.Signal(syscall.SIGSTOP)
	for _, which := range []string{"a release", "a repeated release"} {
		if _, err := d.node.Output(d.berth, "release", "a", "--wait=300ms"); err == nil || !strings.Contains(err.Error(), "n1: pending") {
			t.Errorf("%s behind a frozen agent gave %v", which, err)
		}
	}
	// The program itself looks for its port in the kernel.
	run := d.node.Start(d.berth, "run", "--name", "job", "--port", "p,host=7150", "--", "sh", "-c", d.berth+" firewall show | grep -q 7150 && echo guarded || echo early")
	d.awaitStatus("job", api.Pending, "has not confirmed")
	agent.Signal(syscall.SIGCONT)
	if said := run.Await("guarded|early")[0]; said != "guarded" {
		t.Error("the program started before its rules")
	}
	d.node.Run(d.berth, "apply", "-f", d.file("berth.yaml", ownRanges), "--wait")
	d.closed(d.office, target)
}

func TestRulesThatNobodyKeepsAreReported(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	_, agent := d.start(standardRanges())
	agent.Stop()
	d.startAgent("--firewall=false")
	d.awaitNode("its firewall is off", func(s api.NodeStatus) bool { return !s.Firewall })
	if found := d.findings("--node", "n1"); !strings.Contains(found, "rules_stale") {
		t.Errorf("doctor found %q", found)
	}
}
